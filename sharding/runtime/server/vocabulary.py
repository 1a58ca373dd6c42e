"""A tokenizer's tokens as bytes: to name them in `logprobs`, and for llguidance to hold them to a grammar."""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from sharding.errors import InputError
from sharding.runtime.inputs.tokenizer import REPLACEMENT, Tokenizer
from sharding.runtime.server.failures import Refusal
from sharding.theta.layout import Array

# Where any amount of white space is allowed, a model may write nothing else.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, size, sorted(it for it in ends if 0 <= it < size)
        self.bytes_of = cache(self._bytes_of)

    def spelled(self, token: int) -> str:
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def constraint(self, grammar: str, param: str) -> Callable[[], "Grammar"]:
        matcher = LLMatcher(self._guide, grammar, log_level=0)
        if matcher.is_error():
            raise Refusal(f"cannot enforce `{param}`: {matcher.get_error()[:500]}", param)
        return lambda: Grammar(matcher.deep_copy())

    def _bytes_of(self, token: int) -> bytes:
        text = self._within_a_text(token)
        return self._guide.decode_bytes([token]) if REPLACEMENT in text else text.encode()

    def _within_a_text(self, token: int) -> str:
        opening = self._tokenizer.ordinary_start
        return self._tokenizer.decode([*opening, token])[len(self._tokenizer.decode(opening)) :]

    @cached_property
    def _guide(self) -> LLTokenizer:
        backend = self._tokenizer.backend
        try:
            return LLTokenizer(backend.to_str() if backend else "{}", self._size, self._ends or None)
        except ValueError:  # it reads only tokenizers that work on bytes, and have no more tokens than logits
            texts = [self._within_a_text(token) for token in range(self._size)]
            words = _Words(texts, self._tokenizer.special_ids, self._ends)
            return LLTokenizer(TokenizerWrapper(words), eos_token=self._ends or None)


class _Words:
    """What llguidance asks of any other tokenizer."""

    bos_token_id = None

    def __init__(self, texts: list[str], special: Collection[int], ends: list[int]) -> None:
        self.tokens = [b"" if REPLACEMENT in text else text.encode() for text in texts] + [b"<end>"]
        self.special_token_ids = [*(it for it in special if it < len(texts)), len(texts)]
        self.eos_token_id = ends[0] if ends else len(texts)
        self._ids = {word: id for id, word in enumerate(self.tokens) if word and id not in special}

    def __call__(self, data: bytes) -> list[int]:
        """Some tokens that spell the data, or as much of it as they can."""
        tokens = []
        while size := next((n for n in range(min(len(data), 32), 0, -1) if data[:n] in self._ids), 0):
            tokens.append(self._ids[data[:size]])
            data = data[size:]
        return tokens


class Grammar:
    """One generation's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def forbid(self, logits: Array) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        np.copyto(logits, -np.inf, where=allowed[: len(logits)] == 0)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            raise InputError(f"cannot hold the answer to the schema: {reason}", hint="simplify the schema")


def json_grammar(schema: dict[str, Any]) -> str:
    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
