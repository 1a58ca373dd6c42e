"""An answer in the shape of OpenAI's Responses API."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from sharding.runtime.engine.generation import Generation, Part
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.responses_input import ResponsesBody
from sharding.runtime.server.writers import BlockWriter, Event, new_id

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "tool_choice",
    "tools",
)


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, model: str, generation: Generation) -> None:
        super().__init__(generation)
        self._offered, self._numbers = body.offered(), count()
        self._item: dict[str, Any] = {}  # that is being written
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "reasoning": msgspec.to_builtins(body.reasoning),
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def begin(self) -> Iterator[Event]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def failure(self, refusal: Refusal) -> Event:
        error = {
            "code": "server_error" if refusal.status >= 500 else "invalid_prompt",
            "message": str(refusal),
        }
        return self._event("failed", response=self._response("failed") | {"error": error})

    def document(self) -> dict[str, Any]:
        generation = self._generation
        prompt, new = generation.request.asked_tokens, len(generation.tokens)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.reused, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt + new,
        }
        if generation.finish == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"usage": usage, "incomplete_details": details}
        return self._response("completed") | {"usage": usage}

    def _response(self, status: str) -> dict[str, Any]:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self._blocks), **unknown}

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _about_item(self, name: str, /, **fields: Any) -> Event:
        return self._event(name, item_id=self._item["id"], output_index=len(self._blocks), **fields)

    def _begin_block(self, part: Part) -> Iterator[Event]:
        item: dict[str, Any]
        if part.kind == "reasoning":
            item = {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        elif part.kind == "content":
            item = {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
        else:
            offered = self._offered[part.function]
            item = {"call_id": new_id("call"), "name": offered.tool["name"]}
            item |= {"namespace": offered.namespace} if offered.namespace else {}
            if offered.is_free_form:
                item |= {"id": new_id("ctc"), "type": "custom_tool_call", "input": ""}
            else:
                item |= {"id": new_id("fc"), "type": "function_call", "arguments": ""}
        self._item = item | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._blocks), item=self._item)
        if part.kind != "call":
            yield self._about_item(
                "content_part.added", content_index=0, part=_content(part._replace(text=""))
            )

    def _add(self, part: Part) -> Iterator[Event]:
        name, _, text, more = self._written(part)
        yield self._about_item(f"{name}.delta", delta=text, **more)

    def _end_block(self, whole: Part, is_last: bool) -> Iterator[Event]:
        name, field, text, more = self._written(whole)
        is_cut = is_last and self._generation.finish == "length"
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        if whole.kind == "call":
            item[field], more = text, {"name": item["name"]}
        yield self._about_item(f"{name}.done", **{field: text}, **more)
        if whole.kind != "call":
            item["content"] = [_content(whole)]
            yield self._about_item("content_part.done", content_index=0, part=_content(whole))
        yield self._event("output_item.done", output_index=len(self._blocks), item=item)
        self._blocks.append(item)

    def _written(self, part: Part) -> tuple[str, str, str, dict[str, Any]]:
        """The name of its events, the field for its text, that text, and the events' other fields."""
        if part.kind == "reasoning":
            return "reasoning_text", "text", part.text, {"content_index": 0}
        if part.kind == "content":
            return "output_text", "text", part.text, {"content_index": 0, "logprobs": []}
        if self._offered[part.function].is_free_form:
            return "custom_tool_call_input", "input", _free_text(part.text), {}
        return "function_call_arguments", "arguments", part.text, {}

    def _end(self) -> Iterator[Event]:
        response = self.document()
        yield self._event(response["status"], response=response)


def _content(part: Part) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _free_text(arguments: str) -> str:
    """The one text among them, whatever the model has called it."""
    with suppress(ValueError, AttributeError):
        [text] = json.loads(arguments).values()
        if isinstance(text, str):
            return text
    return arguments
