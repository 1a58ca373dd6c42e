"""An answer in the shape of Anthropic's Messages API."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sharding.runtime.engine.generation import Generation, Part
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.writers import BlockWriter, Event, new_id

_SIGNATURE = "unsigned"  # clients send reasoning back only if it has one


class MessageWriter(BlockWriter):
    def __init__(self, model: str, generation: Generation) -> None:
        super().__init__(generation)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        self._block: dict[str, Any] = {}  # that is being written

    def begin(self) -> Iterator[Event]:
        """What the cache holds is not known yet, so the last events have the usage again."""
        usage = {"input_tokens": self._generation.request.asked_tokens, "output_tokens": 0}
        message: Event = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        yield {"type": "message_start", "message": message}

    def failure(self, refusal: Refusal) -> Event:
        return refusal.for_anthropic()

    def document(self) -> dict[str, Any]:
        return {**self._head, "content": self._blocks, **self._ending(), "usage": self._usage()}

    def _ending(self) -> dict[str, Any]:
        generation = self._generation
        if generation.finish == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if generation.stop_string and not self._has_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": generation.stop_string}
        return {"stop_reason": "tool_use" if self._has_calls else "end_turn", "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        generation = self._generation
        return {
            "input_tokens": generation.request.asked_tokens - generation.reused,
            "cache_read_input_tokens": generation.reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(generation.tokens),
        }

    def _event(self, name: str, **fields: Any) -> Event:
        return {"type": f"content_block_{name}", "index": len(self._blocks), **fields}

    def _begin_block(self, part: Part) -> Iterator[Event]:
        if part.kind == "call":
            self._block = {"type": "tool_use", "id": new_id("toolu"), "name": part.function, "input": {}}
        elif part.kind == "reasoning":
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            self._block = {"type": "text", "text": ""}
        yield self._event("start", content_block=self._block)

    def _add(self, part: Part) -> Iterator[Event]:
        if part.kind == "call":
            delta = {
                "type": "input_json_delta",
                "partial_json": json.dumps(_input_of(part), ensure_ascii=False),
            }
        else:
            delta = {"type": f"{self._block['type']}_delta", self._block["type"]: part.text}
        yield self._event("delta", delta=delta)

    def _end_block(self, whole: Part, is_last: bool) -> Iterator[Event]:
        block = self._block | (
            {"input": _input_of(whole)} if whole.function else {self._block["type"]: whole.text}
        )
        if whole.kind == "reasoning":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self._blocks.append(block)

    def _end(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}


def _input_of(call: Part) -> dict[str, Any]:
    """It must be an object. With an empty one, the client tells the model what is missing."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(call.text), dict):
            return arguments
    return {}
