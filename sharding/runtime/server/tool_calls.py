"""Finding a model's calls of tools in its text, in the formats that the common chat templates teach."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sharding.runtime.engine.generation import before_any_start
from sharding.runtime.server.bodies import Function

# Hermes, Qwen and SmolLM; Mistral; Llama 3; Granite and Phi; Llama 3's own functions.
OPENINGS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>", "<function=")
MARKS = (*OPENINGS[:-1], "</tool_call>", "<|/tool_call|>", "[ARGS]", "[CALL_ID]")  # may be special tokens

_OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
_BETWEEN = re.compile(rf"(?:[\s;]|</function>|{'|'.join(map(re.escape, MARKS))})*")
_NAME_FIRST = re.compile(r"<function=([^>]+)>\s*|([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_JSON = json.JSONDecoder()


class CallFinder:
    """Passes text on until a call may have begun, and holds the rest to the end."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self._functions = {function.name: function for function in functions}
        self._held, self._has_spoken, self._is_calling = "", False, False

    @property
    def held_characters(self) -> int:
        return len(self._held)

    def add(self, text: str) -> str:
        held = self._held = self._held + text
        if self._is_calling or (not self._has_spoken and held.lstrip().startswith("{")):
            self._is_calling = True  # Llama 3 writes bare JSON
            return ""
        opening = _OPENING.search(held)
        self._is_calling = opening is not None
        said = held[: opening.start() if opening else before_any_start(held, OPENINGS)].rstrip()
        self._held, self._has_spoken = held[len(said) :], self._has_spoken or bool(said)
        return said

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls. What is no whole call of a given tool stays text."""
        calls, position = [], 0
        try:
            while self._is_calling and (position := _skip(self._held, position)) < len(self._held):
                found, position = self._read(self._held, position)
                calls += list(self._formatted(found))
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return self._held[position if calls else 0 :], calls

    def _read(self, text: str, start: int) -> tuple[list[Any], int]:
        if (named := _NAME_FIRST.match(text, start)) is None:
            found, end = _JSON.raw_decode(text, start)
            calls = found if isinstance(found, list) else [found]
        elif text.startswith("{", named.end()):
            arguments, end = _JSON.raw_decode(text, named.end())
            calls = [{"name": named[1] or named[2], "arguments": arguments}]
        else:
            arguments, end = {}, named.end()
            while parameter := _PARAMETER.match(text, end):
                arguments[parameter[1]] = self._typed(named[1], parameter[1], parameter[2])
                end = parameter.end()
            if not text.startswith("</function>", end):
                raise ValueError("the call is cut short")
            calls = [{"name": named[1], "arguments": arguments}]
        if not calls or any(call["name"] not in self._functions for call in calls):
            raise LookupError("no such tool")
        return calls, end

    def _typed(self, function: str, parameter: str, text: str) -> Any:
        """Qwen's XML has no quotes, so only the schema tells a text from a number."""
        schema = (self._functions[function].parameters or {}).get("properties")
        own = schema.get(parameter) if isinstance(schema, Mapping) else None
        kinds = [own, *own.get("anyOf", ())] if isinstance(own, Mapping) else []
        if any(isinstance(it, Mapping) and "string" in it.get("type", ()) for it in kinds):
            return text
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            return text

    @staticmethod
    def _formatted(calls: list[Any]) -> Iterator[dict[str, Any]]:
        for call in calls:
            arguments = call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            function = {"name": call["name"], "arguments": text.encode(errors="backslashreplace").decode()}
            # Mistral's templates take only ids of nine letters and digits.
            yield {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _skip(text: str, position: int) -> int:
    between = _BETWEEN.match(text, position)
    return between.end() if between else position
