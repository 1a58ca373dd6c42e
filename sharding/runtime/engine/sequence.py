"""A request's tokens, and how far the engine has come with them."""

import hashlib
from array import array
from functools import cached_property
from typing import NamedTuple

from sharding.ir.paging import PAGE_SIZE, SHORTEST_CHUNK
from sharding.runtime.engine.encoder_inputs import position_ids_of
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.sampling import Draw
from sharding.theta.layout import Array

# A chat template ends a prompt with up to so many tokens that the next turn's prompt may spell otherwise.
_GENERATION_PROMPT = 8


class Sequence:
    """One row of tokens that grows. A request has one, and a beam search has one for each beam."""

    def __init__(self, request: Request, arrival: int, refill_at: int | None = None) -> None:
        self.request, self.arrival, self._refill_at = request, arrival, refill_at
        self.tokens = [*request.prompt, *request.generated]  # and then what is generated
        self.longest = len(request.prompt) + request.max_new_tokens - 1  # the last token goes into no step
        self.computed = 0  # so many tokens are in its state, once the steps submitted so far are done
        self.settled = 0  # so many of those are there for good
        self.drafts = 0  # so many of its last tokens are guesses
        self.epoch = 0  # outputs that were asked for in an earlier one are void
        self.wanted = 0 if request.scores_prompt else len(self.tokens) - 1  # the next output to ask for
        self.awaited = 0  # outputs that are asked for and not back
        self.reused = 0  # tokens of the prompt that came from the prefix cache
        self.turn = 0  # the last step that it was in
        self.is_running = False  # it holds state
        self.is_finished = False
        self.may_share, self.has_shared = True, False
        self.branch_points: set[int] = set()  # where other sequences are likely to part from it
        self.branch_at(len(self.tokens) - _GENERATION_PROMPT)
        self._keys: list[bytes] = []

    def continued(self, token: int) -> "Sequence":
        """Another that has one more token, and no state."""
        child = Sequence(self.request, self.arrival, self._refill_at)
        child.tokens, child.wanted, child.reused = [*self.tokens, token], len(self.tokens), self.reused
        child.has_shared = self.has_shared
        child._keys = [] if child.is_outgrown else list(self._keys)
        return child

    @property
    def certain(self) -> int:
        return len(self.tokens) - self.drafts

    def go_back_to(self, position: int) -> None:
        """Drop its drafts, and ask for the outputs from this position on again."""
        del self.tokens[self.certain :]
        self.drafts, self.wanted, self.epoch = 0, position, self.epoch + 1

    def draw_for_draft(self) -> Draw:
        """With the random numbers of the model's own next token, a good drafter draws the same."""
        return self.request.sampler.draw_as_is(len(self.tokens) - len(self.request.prompt))

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if self.is_outgrown:
            self._keys.clear()

    @property
    def is_outgrown(self) -> bool:
        """Its last token changed the rotary frequencies, so the state of all before it no longer holds."""
        return len(self.tokens) - 1 == self._refill_at

    def branch_at(self, position: int) -> None:
        if position >= SHORTEST_CHUNK:  # fewer tokens are computed as fast as a snapshot is made
            self.branch_points.add(position // PAGE_SIZE * PAGE_SIZE)

    @cached_property
    def position_ids(self) -> Array:
        return position_ids_of(self.longest + 1, self.request.images)

    def key(self, page: int) -> bytes:
        """It stands for all that shapes the state up to the end of this page."""
        request, keys = self.request, self._keys
        while len(keys) <= page:
            first = len(keys) * PAGE_SIZE
            # Past `refill_at`, the same tokens leave other values.
            is_refilled = bytes([len(self.tokens) > (self._refill_at or 0)])
            before = keys[-1] if keys else hashlib.sha256(is_refilled + request.cache_salt).digest()
            sources = [
                request.source,
                *(it.source for it in request.images if 0 <= it.at[0] - first < PAGE_SIZE),
            ]
            tokens = array("q", self.tokens[first : first + PAGE_SIZE]).tobytes()
            keys.append(
                hashlib.sha256(b"".join([before, *(it.key for it in sources if it), tokens])).digest()
            )
        return keys[page]

    def next_key(self) -> bytes | None:
        """That of the page which it would fill next, if another sequence's could stand in for that."""
        page = self.computed // PAGE_SIZE
        return self.key(page) if self.may_share and (page + 1) * PAGE_SIZE <= self.wanted else None


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int
