"""What the engine is asked, and what it answers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage
from sharding.runtime.engine.sampling import Sampler, Score
from sharding.theta.layout import Array

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Search:
    """Beam search, with the meaning of transformers' settings."""

    beams: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to continue."""

    prompt: Sequence[int]
    max_new_tokens: int
    sampler: Sampler
    ends: Collection[int] = ()  # it is finished after one of these tokens
    scores_prompt: bool = False  # each of the prompt's tokens but the first has an event too
    name: str = "the prompt"
    source: EncoderInput | None = None  # an encoder-decoder's
    images: Sequence[PromptImage] = ()
    search: Search | None = None  # its events then come all at the end
    logprobs: int | None = None  # with a number, each event has a score that lists so many tokens
    keeps_logits: bool = False
    generated: Sequence[int] = ()  # its first new tokens, if it was cancelled and now goes on
    prediction: Sequence[int] = ()  # what the answer is expected to be like
    cache_salt: bytes = b""  # it shares the prefix cache only with requests of the same salt
    admissions: list[float] = field(default_factory=list)  # the scheduler notes when it joins the batch

    @property
    def asked_tokens(self) -> int:
        """Those of the user's prompt."""
        return self.source.positions if self.source else len(self.prompt)


class Event(NamedTuple):
    """The token that follows a request's token at `position`."""

    request: Request
    position: int
    token: int | None = None  # None after an error, or if no new token is wanted
    finish: Finish | None = None
    score: Score | None = None
    logits: Array | None = None  # at least where the request keeps them
    reused: int = 0  # how many of the prompt's tokens were found in the cache
    error: Exception | None = None  # this finishes the request too, and no other
    was_drafted: bool = False
    rejected: int = 0  # the drafts that were dropped in its place
