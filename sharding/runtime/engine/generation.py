"""One request as its asker sees it: text, stop strings and log-probabilities over the engine's tokens."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from sharding.runtime.engine.request import Event, Finish, Request
from sharding.runtime.engine.sampling import Constraint, Rule, Sampling, Score
from sharding.theta.layout import Array


class Guide(Constraint, Protocol):
    """A constraint that holds resources, and whose `forbid` may raise `MaskNotReady`."""

    def close(self) -> None: ...


class MaskNotReady(Exception):
    """A constraint is still computing its token mask. The engine goes on without that generation."""

    def __init__(self, mask: Future[Any]) -> None:
        self.mask = mask


@dataclass(frozen=True)
class Options:
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None
    usual_new_tokens: int | None = 64  # without `max_new_tokens`, if so many fit; None is all that fit
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    as_text: bool = True
    keeps_special: bool = False  # special tokens stay in the text
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each chosen one
    scores_prompt: bool = False
    keep_logits: bool = False
    constraint: Callable[[], Guide] | None = None
    rule: Rule | None = None
    beams: int = 1
    prediction: Sequence[int] = ()
    stop_token_ids: Collection[int] = ()
    kept_tokens: int | None = None  # a longer prompt loses its beginning
    fits_context: bool = False  # `max_new_tokens` shrinks to the room that is left
    cache_salt: bytes = b""


class Detokenizer(Protocol):
    def add(self, token: int) -> str:
        """The text that this token settles."""

    def rest(self) -> str:
        """The text of the tokens that are not settled yet."""

    def visible(self, text: str) -> str:
        """Without what is in it only for stop strings to match."""


class Part(NamedTuple):
    """A stretch of an answer's content or reasoning, or a whole call with its arguments as JSON."""

    kind: Literal["content", "reasoning", "call"]
    text: str
    function: str = ""


def joined(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


class Reader(Protocol):
    """Splits an answer into its parts."""

    is_done: bool  # it takes no more

    @property
    def is_reasoning(self) -> bool: ...

    def add(self, text: str, is_last: bool = False) -> list[Part]: ...


class Delta(NamedTuple):
    """What a generation has gained since its last piece."""

    generation: "Generation"
    parts: list[Part]
    scores: list[Score]
    finish: Finish | None

    @property
    def text(self) -> str:
        return joined(self.parts, "content")


class Generation:
    def __init__(
        self,
        request: Request,
        options: Options,
        stream: Detokenizer | None,
        constraint: Guide | None,
        reader: Reader | None = None,
    ) -> None:
        self.request = request
        self.tokens: list[int] = []  # the new ones
        self.times: list[float] = []  # at which each came
        self.logits: list[Array] = []
        self.finish: Finish | None = None
        self.stop_string: str | None = None  # that ended it
        self.parts: list[Part] = []  # the settled ones; none is empty
        self.reused = self.drafted = self.accepted = self.reasoning_tokens = 0
        self._options, self._stream, self._constraint, self._reader = options, stream, constraint, reader
        self._held, self._taken = "", 0
        self._scores: list[Score] = []

    @property
    def text(self) -> str:
        """Its content, without what may yet turn out to begin a stop string or a mark."""
        return joined(self.parts, "content")

    def advance(self, event: Event) -> None:
        if event.error:
            raise event.error
        self.finish = event.finish
        if not self.tokens:
            self.reused = event.reused
        if event.token is None:
            return
        if event.score:
            self._scores.append(event.score)
        if event.position + 1 < len(self.request.prompt):
            return
        self.tokens.append(event.token)
        self.times.append(time.perf_counter())
        if self._options.keep_logits and event.logits is not None:
            self.logits.append(event.logits.copy())
        self.accepted += event.was_drafted
        self.drafted += event.was_drafted + event.rejected
        if self._stream:
            self._write(self._stream, event.token)

    def remainder(self) -> Request:
        """The request for the tokens that are still to come."""
        if not self.tokens:
            return self.request
        return replace(self.request, generated=tuple(self.tokens), scores_prompt=False)

    def close(self) -> None:
        """Free what only the next token would need."""
        if self._constraint:
            self._constraint.close()

    @property
    def has_news(self) -> bool:
        return bool(self.finish) or len(self.parts) > self._taken

    def take(self) -> Delta:
        piece = Delta(self, self.parts[self._taken :], self._scores, self.finish)
        self._taken, self._scores = len(self.parts), []
        return piece

    def _write(self, stream: Detokenizer, token: int) -> None:
        options, reader = self._options, self._reader
        was_reasoning = bool(reader and reader.is_reasoning)
        may_stop = not was_reasoning and len(self.tokens) > options.sampling.min_new_tokens
        stops = options.stop if may_stop else ()
        settled = self._held + ("" if token in options.stop_token_ids else stream.add(token))
        whole = settled + stream.rest() if stops or self.finish else settled
        if found := [(at, stop) for stop in stops if (at := whole.find(stop)) >= 0]:
            end, self.stop_string = min(found)
            new, self.finish = whole[:end], "stop"
        elif self.finish:
            new = whole
        else:
            safe = before_any_start(settled, stops)
            new, self._held = settled[:safe], settled[safe:]
        visible = stream.visible(new)
        if reader:
            self.parts += reader.add(visible, is_last=bool(self.finish))
            self.reasoning_tokens += was_reasoning or reader.is_reasoning
            if reader.is_done and not self.finish:
                self.finish = "stop"
        elif visible:
            self.parts.append(Part("content", visible))


def before_any_start(text: str, words: Collection[str]) -> int:
    """The length of the text without an ending that one of the words begins with."""
    first = max(0, len(text) - max(map(len, words), default=0))
    starts = (at for at in range(first, len(text)) if any(word.startswith(text[at:]) for word in words))
    return next(starts, len(text))
