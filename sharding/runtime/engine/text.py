"""Between text and tokens."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sharding.bundle.side_files import NAMES, VOCABULARIES, SideFiles
from sharding.errors import InputError
from sharding.frontends import assembled_tokenizer
from sharding.runtime.engine.chat import as_chat, special_tokens
from sharding.theta.layout import Array


def end_tokens(files: SideFiles) -> set[int]:
    """The tokens that end a text, where transformers looks for them."""
    config = files.json("config.json")
    for settings in (files.json("generation_config.json"), config, config.get("text_config")):
        found = settings.get("eos_token_id") if isinstance(settings, dict) else None
        if found is not None:
            return {token for token in (found if isinstance(found, list) else [found]) if type(token) is int}
    return set()


def _load_tokenizer(files: SideFiles) -> Tokenizer:
    if path := files.path("tokenizer.json"):
        try:
            return Tokenizer.from_buffer(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not a tokenizer: {error}", hint="download the file again") from None
    if not any(map(files.path, VOCABULARIES)):
        raise InputError(
            f"{files.location} has no tokenizer.json or vocabulary, which --prompt needs",
            hint="give ids with --tokens, or write that file with transformers' `save_pretrained`",
        )
    return assembled_tokenizer({name: path for name in NAMES if (path := files.path(name))}, files.location)


class Codec:
    def __init__(self, files: SideFiles, *, chat: bool) -> None:
        self._tokenizer = _load_tokenizer(files)
        self._tokenizer.no_truncation()  # a prompt that is too long is refused, never cut
        self._tokenizer.no_padding()
        self._files, self._chat = files, chat

    def end_of_turn(self) -> set[int]:
        """Some chat models name it only in their tokenizer's settings."""
        word = special_tokens(self._files).get("eos_token") if self._chat else None
        token = self._tokenizer.token_to_id(word) if word else None
        return set() if token is None else {token}

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        for number, prompt in enumerate(prompts, start=1):
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise InputError(f"prompt {number} is not valid UTF-8 text") from None
        texts = as_chat(self._files, list(prompts)) if self._chat else prompts
        try:
            # A template writes its own special tokens.
            return [self._tokenizer.encode(text, add_special_tokens=not self._chat).ids for text in texts]
        except Exception as error:
            if type(error) is not Exception:  # the library raises exactly that; anything else is a bug
                raise
            raise InputError(
                f"the tokenizer of {self._files.location} cannot encode the prompt: {error}",
                hint="check its tokenizer.json, or give ids with --tokens",
            ) from None

    def encode_padded(self, prompts: Sequence[str]) -> dict[str, Array]:
        """An encoder's inputs, padded on the right."""
        rows, padding = self.encode(prompts), self._files.json("config.json").get("pad_token_id")
        if type(padding) is not int:
            padding = self._tokenizer.token_to_id(special_tokens(self._files).get("pad_token", "")) or 0
        longest = max(map(len, rows))
        return {
            "input_ids": np.array([row + [padding] * (longest - len(row)) for row in rows], np.int32),
            "attention_mask": np.array([np.arange(longest) < len(row) for row in rows], np.int32),
        }

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def stream(self) -> "TextStream":
        return TextStream(self._tokenizer)


class TextStream:
    """Text as its tokens come. A character that takes several tokens waits for the last."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._shown = 0

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text: str = self._stream.step(self._tokenizer, token) or ""
        self._shown += len(text)
        return text

    def rest(self) -> str:
        return str(self._tokenizer.decode(self._tokens, skip_special_tokens=True))[self._shown :]
