"""A tokenizer's tokens as bytes: to name them in `logprobs`, and for llguidance to hold them to a grammar."""

from collections.abc import Collection
from functools import cache, cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from sharding.runtime.inputs.tokenizer import REPLACEMENT, Tokenizer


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

    def _bytes_of(self, token: int) -> bytes:
        text = self._within_a_text(token)
        return self.for_grammars.decode_bytes([token]) if REPLACEMENT in text else text.encode()

    def _within_a_text(self, token: int) -> str:
        opening = self._tokenizer.ordinary_start
        return self._tokenizer.decode([*opening, token])[len(self._tokenizer.decode(opening)) :]

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        backend = self._tokenizer.backend
        try:
            return LLTokenizer(backend.to_str() if backend else "{}", self._size, self._ends or None)
        except ValueError:  # it reads only tokenizers that work on bytes, and have no more tokens than logits
            texts = [self._within_a_text(token) for token in range(self._size)]
            words = _Words(
                texts, self._tokenizer.special_ids.union(self._tokenizer.controls.values()), self._ends
            )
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
