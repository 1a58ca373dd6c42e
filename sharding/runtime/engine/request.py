"""A request, and how far the engine has come with it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage, position_ids_of
from sharding.runtime.engine.pages import page_key
from sharding.theta.layout import Array

Finish = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    choose: Callable[[Array], int]  # the next token, from the logits
    ends: Collection[int] = ()  # it is finished after one of these tokens
    scores_prompt: bool = False  # whether the logits after each of the prompt's tokens are wanted too
    name: str = "the prompt"
    source: EncoderInput | None = None  # an encoder-decoder's
    images: Sequence[PromptImage] = ()
    search: "Search | None" = None  # in place of `choose`
    is_beam: bool = False  # a request that is one token longer may take its last page over

    @property
    def asked_tokens(self) -> int:
        """Those of the user's prompt."""
        return self.source.positions if self.source else len(self.prompt)


@dataclass(frozen=True)
class Search:
    """Beam search, with the meaning of transformers' settings."""

    beams: int
    adjusted: Callable[[Sequence[int], Array], Array]  # the log-probabilities after these new tokens
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


class Event(NamedTuple):
    """The logits after a request's token at `position`, and the token that follows it."""

    request: Request
    position: int
    logits: Array
    token: int | None = None  # None after an error, or if no new token is wanted
    finish: Finish | None = None
    error: Exception | None = None  # this finishes the request too, and no other
    reused: int = 0  # how many of the prompt's tokens were found in the cache


class Row:
    def __init__(self, request: Request, capacity: Capacity, arrival: int) -> None:
        self.request, self.arrival = request, arrival
        self.tokens = list(request.prompt)  # and then what is generated
        self.sent = 0  # so many tokens are in its state, once the calls made so far are done
        self.wanted = 0 if request.scores_prompt else len(self.tokens) - 1  # the next logits to ask for
        self.awaited = 0  # logits that are asked for and not back
        self.reused = 0
        self.turn = 0  # the last call that it was in
        self.slot: int | None = None  # while it runs
        self.pages: list[int] = []
        self.ring: list[int] = []  # the pages of its sliding windows, which it uses in turn
        self.keys: list[bytes] = []
        self.source_slot: int | None = None
        self._capacity = capacity

    @property
    def revisits(self) -> bool:
        """A call gives only a row's last logits. So a prompt to score goes in whole, and then each of its
        tokens goes in again as a row of its own, over the same pages."""
        return self.wanted < len(self.request.prompt) - 1 and not self._capacity.has_slots

    @property
    def unsent(self) -> int:
        """The tokens that can go in now."""
        if self.wanted == len(self.tokens):
            return 0
        return (len(self.request.prompt) - 1 if self.revisits else self.wanted + 1) - self.sent

    @property
    def prefills(self) -> bool:
        return self.unsent > 1 or not self.sent

    @property
    def may_grow(self) -> bool:
        last = len(self.request.prompt) + self.request.max_new_tokens - 1
        return len(self.pages) < self._capacity.pages_for(last)

    @cached_property
    def places(self) -> Array:
        return position_ids_of(len(self.request.prompt) + self.request.max_new_tokens, self.request.images)

    def chunk_stop(self, budget: int) -> int:
        """An image that is seen whole goes into one call."""
        stop, encoder = self.sent + min(self.unsent, budget), self._capacity.encoder
        for image in self.request.images if encoder and encoder.is_seen_whole else ():
            if image.at[0] < stop < image.end:
                return int(image.at[0]) if image.at[0] > self.sent else image.end
        return stop

    def key(self, page: int) -> bytes:
        while len(self.keys) <= page:
            self.keys.append(self.key_up_to((len(self.keys) + 1) * self._capacity.page_size))
        return self.keys[page]

    def key_up_to(self, stop: int) -> bytes:
        """Of a page that is filled so far."""
        page, within = divmod(stop - 1, self._capacity.page_size)
        first, request = stop - 1 - within, self.request
        # Past `refill_at`, the same tokens leave other values.
        before = (
            self.key(page - 1) if page else bytes([len(self.tokens) > (self._capacity.refill_at or 0)]) * 32
        )
        sources = [request.source, *(it.source for it in request.images if first <= it.at[0] < stop)]
        return page_key(b"".join([before, *(it.key for it in sources if it)]), self.tokens[first:stop])

    def next_key(self) -> bytes | None:
        """Of the page that it would fill next, if another row's could stand in for that."""
        page, within = divmod(self.sent, self._capacity.page_size)
        if within or self._capacity.has_slots or self.sent + self._capacity.page_size > self.wanted:
            return None
        return self.key(page)
