"""Reading an answer by the checkpoint's own `response_template`, for a family that shardc does not know."""

from typing import Any

from sharding.frontends.response_templates import response_parser
from sharding.runtime.engine.generation import Part
from sharding.runtime.inputs.answers import Expected, PartWriter
from sharding.runtime.inputs.marks import Marks, unmarked

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class TemplateReader(PartWriter):
    def __init__(self, marks: Marks, expected: Expected, template: dict[str, Any], prompt: str) -> None:
        super().__init__(marks, expected)
        tools = [{"name": name, "parameters": schema} for name, schema in expected.schemas.items()]
        self._parser = response_parser(template, prompt, tools)
        self._region, self._unread = "", ""  # the text that no part has been made of yet
        for event in self._parser.initial_events:
            self._region = "" if event["type"] == "region_close" else event["field"]

    @property
    def is_reasoning(self) -> bool:
        return self._region in REASONING_FIELDS

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        if self._parser is None:
            self._say("content", text)
            return self._taken(is_last)
        self._unread += text
        try:
            for event in self._parser.feed(unmarked(text)):
                self._note(event)
            for event in self._parser.finalize()[1] if is_last else ():
                self._note(event)
        except (ValueError, LookupError, TypeError, RecursionError):  # the rest stays content
            self._say("content", unmarked(self._unread))
            self._parser, self._region = None, ""
        return self._taken(is_last)

    def _note(self, event: dict[str, Any]) -> None:
        kind, name = event["type"], event["field"]
        self._region = "" if kind == "region_close" else name
        if kind == "region_chunk" and name in ("content", *REASONING_FIELDS):
            self._say("content" if name == "content" else "reasoning", self._marks.mark(event["text"]))
            self._follows_mark |= name != "content"
            self._unread = ""
        elif kind == "region_close" and name == "tool_calls":
            found = event["value"] if isinstance(event["value"], list) else [event["value"]]
            functions = [call.get("function", call) for call in found if isinstance(call, dict)]
            if not functions or any(it["name"] not in self._expected.schemas for it in functions):
                raise LookupError("there is no such function")
            for function in functions:
                self._call(function["name"], function.get("arguments", {}))
            self._unread = ""
