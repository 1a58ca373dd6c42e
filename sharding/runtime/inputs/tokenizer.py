"""Between text and tokens, through transformers' tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from sharding.bundle.side_files import TOKENIZER_NAMES, TOOL_TEMPLATE, VOCABULARIES, SideFiles
from sharding.errors import InputError
from sharding.frontends.tokenizing import GIVE_IDS, load_tokenizer, tidies_text
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.templates import ChatTemplate
from sharding.theta.layout import Array

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
LONGEST_TOKEN = 128  # characters; no real text averages more
_COUNTED_CHARACTERS = 2**16  # at a time


def has_tokenizer(files: SideFiles) -> bool:
    return any(map(files.path, VOCABULARIES))


class Tokenizer:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, files: SideFiles, chat_template: str | None = None, **options: Any) -> None:
        """`chat_template` and `options` override the checkpoint's."""
        if not has_tokenizer(files):
            raise InputError(
                f"{files.location} has no tokenizer.json or vocabulary, which text needs",
                hint=f"{GIVE_IDS}, or write that file with transformers' `save_pretrained`",
            )
        self._files = files
        self._paths = {name: path for name in TOKENIZER_NAMES if (path := files.path(name))}
        try:
            self.loaded = load_tokenizer(self._paths, files.location, **options)
        except InputError:
            self._name_damaged_file()
            raise
        # Models that also take images may keep their template with their processor.
        for name in ("chat_template.json", "processor_config.json"):
            if not self.loaded.chat_template and isinstance(
                found := files.json(name).get("chat_template"), str
            ):
                self.loaded.chat_template = found
        self.given_template = chat_template
        if chat_template:
            self.loaded.chat_template = chat_template
        elif path := self._paths.get(TOOL_TEMPLATE):
            found = self.loaded.chat_template or {}
            others = found if isinstance(found, dict) else {"default": found}
            self.loaded.chat_template = others | {"tool_use": path.read_text("utf-8", "replace")}
        self.template = ChatTemplate(self.loaded, files.location)
        self.tidies = tidies_text(self.loaded)
        self.backend: Any = getattr(self.loaded, "backend_tokenizer", None)  # a few are written in Python
        special = self.loaded.all_special_ids
        if self.backend:
            # transformers would do this in the first call, which may not be the only thread's.
            self.backend.no_truncation()
            self.backend.no_padding()
            special = [id for id, token in self.backend.get_added_tokens_decoder().items() if token.special]
        self.special_ids = frozenset[int](special)  # those that a text leaves out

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

    @property
    def has_template(self) -> bool:
        return bool(self.loaded.chat_template)

    @cached_property
    def controls(self) -> dict[str, int]:
        """The added tokens that a grammar does not take for text, by llguidance's rule."""
        added = {token.content: id for id, token in self.loaded.added_tokens_decoder.items()}
        return {
            word: id
            for word, id in added.items()
            if word and (id in self.special_ids or (word.startswith("<") and word.endswith(">")))
        }

    def end_of_turn(self) -> set[int]:
        """Some chat models name it only in their tokenizer's settings."""
        return {self.loaded.eos_token_id} - {None}

    def render(self, chat: Chat) -> str:
        return str(self.template.apply(chat, self.template.shaped(chat), tokenize=False))

    def encode(
        self, prompt: str | Chat, name: str = "the prompt", capacity: Capacity | None = None, **options: Any
    ) -> list[int]:
        """One that is far past `capacity` is refused early. `options` are transformers'."""
        if isinstance(prompt, str):
            self.check(prompt, name, capacity)
            with self._failures_explained():
                return list(self.loaded.encode(prompt, **options))
        messages = self.template.shaped(prompt)
        self.check(self.template.apply(prompt, messages, tokenize=False), name, capacity)
        return list(self.template.apply(prompt, messages, return_dict=False, **options))

    def check(self, text: str, name: str, capacity: Capacity | None) -> None:
        """Tokenizing takes 100 times a text's memory, so a long text is first counted in pieces."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} is not valid UTF-8 text") from None
        if capacity and (
            len(text) > LONGEST_TOKEN * capacity.longest or self._is_past(text, capacity.longest)
        ):
            raise capacity.too_long(f"{name} has {len(text)} characters, which is far", "shorten the prompt")

    def _is_past(self, text: str, limit: int) -> bool:
        count = 0
        for end in range(_COUNTED_CHARACTERS, len(text), _COUNTED_CHARACTERS):
            with self._failures_explained():
                tokens = self.loaded.encode(text[end - _COUNTED_CHARACTERS : end], add_special_tokens=False)
            count += len(tokens) - LONGEST_TOKEN  # a cut may break a token into its characters
            if count > limit:
                return True
        return False

    @contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is not Exception:  # the library raises exactly that; anything else is a bug
                raise
            raise InputError(
                f"the tokenizer of {self._files.location} cannot encode the prompt: {error}",
                hint=f"check its tokenizer.json, or {GIVE_IDS}",
            ) from None

    def padded(self, rows: Sequence[Sequence[int]], width: int) -> dict[str, Array]:
        """An encoder's inputs, padded on the right."""
        return {
            "input_ids": np.array([[*row, *[self._padding] * (width - len(row))] for row in rows]),
            "attention_mask": np.array([np.arange(width) < len(row) for row in rows], np.int32),
        }

    @cached_property
    def _padding(self) -> int:
        named = self._files.json("config.json").get("pad_token_id")
        return named if type(named) is int else self.loaded.pad_token_id or 0

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens written out."""
        known = tokens if self.backend else [token for token in tokens if token < self._size]
        return str(self.loaded.decode(list(known)))

    def word(self, token: int) -> str | None:
        """Its entry in the vocabulary. A model may have more logits than the tokenizer has entries."""
        return self.loaded.convert_ids_to_tokens(token) if self.backend or token < self._size else None

    @cached_property
    def _size(self) -> int:
        return len(self.loaded)

    @cached_property
    def ordinary_start(self) -> list[int]:
        """Tokens after which any other reads as within a text. At the start, it might lose its space."""
        return self.encode("a", add_special_tokens=False)

    def special_ids_in(self, texts: Sequence[str]) -> set[int]:
        return {id for id, word in self._special_words.items() if any(word in text for text in texts)}

    @cached_property
    def _special_words(self) -> dict[int, str]:
        return {id: word for id in self.special_ids if (word := self.word(id))}
