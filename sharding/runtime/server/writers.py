"""What the APIs that answer in blocks have in common: OpenAI's Responses, and Anthropic's Messages."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from sharding.runtime.engine.generation import Generation, Part
from sharding.runtime.server.failures import Refusal

Event = dict[str, Any]  # its `type` is also its name in a stream


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class BlockWriter(ABC):
    """One generation as events. A run of reasoning, a run of content and a call are each a block."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._blocks: list[dict[str, Any]] = []  # the finished ones
        self._run: list[Part] = []
        self._has_calls = False

    def events(self, parts: Iterable[Part], is_last: bool) -> Iterator[Event]:
        for part in parts:
            if self._run and self._run[0].kind != part.kind:
                yield from self._finished(is_last=False)
            if not self._run:
                yield from self._begin_block(part)
            self._run.append(part)
            yield from self._add(part)
            if part.kind == "call":
                self._has_calls = True
                yield from self._finished(is_last=False)
        if is_last:
            yield from self._finished(is_last=True) if self._run else ()
            yield from self._end()

    def _finished(self, is_last: bool) -> Iterator[Event]:
        whole, self._run = self._run[0]._replace(text="".join(part.text for part in self._run)), []
        yield from self._end_block(whole, is_last)

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> Event:
        """The last event of a stream that has failed."""

    @abstractmethod
    def document(self) -> dict[str, Any]:
        """The whole answer, once all events are made."""

    @abstractmethod
    def _begin_block(self, part: Part) -> Iterator[Event]: ...

    @abstractmethod
    def _add(self, part: Part) -> Iterator[Event]: ...

    @abstractmethod
    def _end_block(self, whole: Part, is_last: bool) -> Iterator[Event]:
        """It also adds the block to the finished ones."""

    @abstractmethod
    def _end(self) -> Iterator[Event]: ...
