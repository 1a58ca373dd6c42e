"""Between text and tokens, with transformers' results."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from sharding.bundle.side_files import TOKENIZER_NAMES, VOCABULARIES, SideFiles
from sharding.errors import InputError
from sharding.frontends.tokenizing import GIVE_IDS, live_tokenizer, saved_tokenizer
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.inputs.chat import Chat, render
from sharding.theta.layout import Array

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
LONGEST_TOKEN = 128  # characters; no real text averages more
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT_TOKENS = 4  # what a token reads as depends on those just before it
_TIDIED_CHARACTERS = 12  # so far back, a tokenizer that tidies spaces may change its mind


def has_tokenizer(files: SideFiles) -> bool:
    return any(map(files.path, VOCABULARIES))


def check_size(text: str, capacity: Capacity, name: str) -> None:
    """This spares tokenizing a text that cannot fit."""
    if len(text) > LONGEST_TOKEN * capacity.longest:
        raise capacity.too_long(f"{name} has {len(text)} characters, which is far", "shorten the prompt")


class Tokenizer:
    def __init__(self, files: SideFiles) -> None:
        if not has_tokenizer(files):
            raise InputError(
                f"{files.location} has no tokenizer.json or vocabulary, which text needs",
                hint=f"{GIVE_IDS}, or write that file with transformers' `save_pretrained`",
            )
        self._files = files
        self._paths = {name: path for name in TOKENIZER_NAMES if (path := files.path(name))}
        try:
            self.saved = saved_tokenizer(self._paths, files.location)
        except InputError:
            self._name_damaged_file()
            raise
        self._backend: Any = self.saved.backend and tokenizers.Tokenizer.from_str(self.saved.backend)

    def _name_damaged_file(self) -> None:
        if path := self._paths.get("tokenizer.json"):
            try:
                tokenizers.Tokenizer.from_buffer(path.read_bytes())
            except ValueError as error:
                hint = "download the file again"
                raise InputError(f"{path} is not a tokenizer: {error}", hint=hint) from None
        for name in self._paths:
            if name.endswith(".json"):
                self._files.json(name)

    @cached_property
    def _live(self) -> Any:
        return live_tokenizer(self._paths, self._files.location)

    @cached_property
    def templates(self) -> Mapping[str, str]:
        # Models that also take images keep theirs with their processor.
        beside = self._files.json("chat_template.json").get("chat_template")
        return self.saved.templates or ({"default": beside} if isinstance(beside, str) else {})

    def end_of_turn(self) -> set[int]:
        """Some chat models name it only in their tokenizer's settings."""
        return {id for role, id in self.saved.role_ids.items() if role == "eos_token"}

    def render(self, chat: Chat) -> str:
        return render(chat, self.templates, self.saved.special_tokens, self._files.location)

    def encode(self, prompt: str | Chat, name: str = "the prompt") -> list[int]:
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} is not valid UTF-8 text") from None
        try:
            if not self.saved.encodes:
                return self._encode_live(prompt, text)
            # A template writes its own special tokens. Only the call for a batch lets other threads run.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=text is prompt)[0].ids)
        except Exception as error:
            if type(error) is not Exception:  # the library raises exactly that; anything else is a bug
                raise
            raise InputError(
                f"the tokenizer of {self._files.location} cannot encode the prompt: {error}",
                hint=f"check its tokenizer.json, or {GIVE_IDS}",
            ) from None

    def _encode_live(self, prompt: str | Chat, text: str) -> list[int]:
        if isinstance(prompt, str) or not self.saved.templates:
            return list(self._live.encode(text, add_special_tokens=text is prompt))
        return list(self._live.apply_chat_template(list(prompt.messages), **prompt.options())["input_ids"])

    def padded(self, rows: Sequence[Sequence[int]], width: int) -> dict[str, Array]:
        """An encoder's inputs, padded on the right."""
        return {
            "input_ids": np.array([[*row, *[self._padding] * (width - len(row))] for row in rows]),
            "attention_mask": np.array([np.arange(width) < len(row) for row in rows], np.int32),
        }

    @cached_property
    def _padding(self) -> int:
        named = self._files.json("config.json").get("pad_token_id")
        return named if type(named) is int else self.saved.role_ids.get("pad_token", 0)

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens written out."""
        if self.saved.decodes:
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        return str(self._live.decode([token for token in tokens if self.word(token) is not None]))

    def word(self, token: int) -> str | None:
        """Its entry in the vocabulary. A model may have more logits than the tokenizer has entries."""
        if self._backend:
            return self._backend.id_to_token(token)  # type: ignore[no-any-return]
        return self._live.convert_ids_to_tokens(token) if token < len(self._live) else None


class TextStream:
    """Text as its tokens come. Its pieces add up to what decoding all at once puts after `before`."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), shown: Collection[int] = ()) -> None:
        """Special tokens are left out, but for those `shown`."""
        self._tokenizer, self._hidden = tokenizer, tokenizer.saved.special_ids.difference(shown)
        self._margin = 0 if tokenizer.saved.decodes else _TIDIED_CHARACTERS
        self._start_after(before)

    def add(self, token: int) -> str:
        if not self._counts(token):
            return ""
        self._tokens.append(token)
        text = self._tokenizer.decode(self._tokens)
        # A character may lack its last bytes, and one stray byte spoils the whole run of bytes before it.
        if text.endswith(REPLACEMENT) or self._is_byte(token):
            return ""
        new = text[self._given : max(0, len(text) - self._margin)]
        self._given += len(new)
        if not self._margin and len(self._tokens) > 4 * _CONTEXT_TOKENS:
            self._start_after(self._tokens)
        return new

    def rest(self) -> str:
        return self._tokenizer.decode(self._tokens)[self._given :]

    def _start_after(self, tokens: Sequence[int]) -> None:
        kept: list[int] = []
        for token in filter(self._counts, reversed(tokens)):
            kept.append(token)
            if len(kept) >= _CONTEXT_TOKENS and not self._is_byte(token):
                break
        self._tokens = kept[::-1]
        self._given = len(self._tokenizer.decode(self._tokens))

    def _counts(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.word(token) is not None

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.word(token) or ""))
