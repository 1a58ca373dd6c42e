"""Constrained decoding. Token masks are computed beside the engine's thread, while the model takes a step."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from sharding.errors import InputError
from sharding.runtime.engine.generation import MaskNotReady
from sharding.runtime.server.admission import THREADS, Lease
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.schema_trial import compiled
from sharding.runtime.server.schemas import measured_bytes
from sharding.theta.layout import Array

MASK_SECONDS = 0.02  # so long the engine waits for a mask; a usual one takes under a millisecond

_mask_threads = ThreadPoolExecutor(THREADS, "mask")


class Grammar:
    """A compiled grammar, which the choices of one request share.

    So do their matchers' lexers, under a lock. A thread that waited for that lock would hold the
    interpreter's, so no choice takes a token until `latest_mask` is done.
    """

    def __init__(self, tokenizer: LLTokenizer, source: str, param: str, lease: Lease) -> None:
        lease.reserve(measured_bytes(source, param))
        self.latest_mask: Future[bytes] | None = None
        self.start, self.first_mask = compiled(tokenizer, source)
        if self.start.is_error():
            raise Refusal(f"cannot enforce `{param}`: {self.start.get_error()[:500]}", param)

    def guide(self) -> "GrammarGuide":
        return GrammarGuide(self)


class GrammarGuide:
    """One generation's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None  # only while the generation runs
        self._mask: Future[bytes] | None = None
        self._is_complete = False

    def forbid(self, logits: Array) -> None:
        if (latest := self._grammar.latest_mask) and wait([latest], MASK_SECONDS).not_done:
            raise MaskNotReady(latest)
        allowed = np.frombuffer(self._mask.result() if self._mask else self._grammar.first_mask, np.uint8)
        np.copyto(logits, -np.inf, where=allowed[: len(logits)] == 0)

    def accept(self, token: int) -> None:
        matcher = self._matcher = self._matcher or self._grammar.start.deep_copy()
        matcher.consume_token(token)
        _check(matcher)
        self._is_complete = matcher.is_stopped()
        self._mask = self._grammar.latest_mask = _mask_threads.submit(_next_mask, matcher)

    def is_complete(self) -> bool:
        return self._is_complete

    def close(self) -> None:
        self._matcher = self._mask = None


def _next_mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_logit_bias()
    _check(matcher)
    return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        raise InputError(f"cannot hold the answer to the schema: {reason}", hint="simplify the schema")
