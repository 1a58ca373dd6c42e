"""From texts to the inputs of a model that has `forward`, as sentence-transformers makes them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import msgspec
import numpy as np
from tokenizers import normalizers

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError, did_you_mean
from sharding.frontends.sentence_modules import EMBEDDINGS, PROMPT_MASK, RESTORE
from sharding.frontends.sentence_settings import NotImplementedSetting, TextSettings, read_text_settings
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.forward import text_inputs
from sharding.runtime.inputs.tokenizer import LONGEST_TOKEN, Tokenizer
from sharding.theta.module_folders import MODULES


@dataclass(frozen=True)
class Row:
    tokens: Sequence[int]
    prompt_length: int = 0  # so many of them are the folder's prompt
    was_cut: bool = False
    token_types: Sequence[int] = ()  # of a pair


class TextEncoder:
    """Tokenizes and pads texts. Those for embeddings get the folder's prompt, and are cut to its length."""

    def __init__(self, files: SideFiles) -> None:
        self._files = files
        self._manifest, self._settings = files.bundle.manifest, _settings_of(files)
        self._tokenizer = Tokenizer(files, **self._settings.tokenizer_options)
        self._lock = threading.Lock()  # truncation is a setting of the whole tokenizer
        if self._settings.lowers_case:
            self._lower_case()
        self._own_length = self._max_length(files)
        self.max_length = self._own_length if self._settings.truncates else None

    @cached_property
    def uncut_tokenizer(self) -> Tokenizer:
        """For other threads, which must not see this one's truncation."""
        return Tokenizer(self._files, **self._settings.tokenizer_options)

    def encode(
        self,
        given: str | Chat | Sequence[int],
        name: str,
        prompt_name: str | None = None,
        cuts: bool = True,
        kept: int | None = None,
    ) -> Row:
        """Token ids and chats are taken as they are, unless only so many tokens are to be `kept`."""
        if isinstance(given, str):
            with self._lock:
                row = self._of_text(given, self._prompt(prompt_name), name, self._longest(kept))
        elif prompt_name is not None:
            raise InputError(f"{name} is not a text, so no prompt can precede it")
        else:
            row = Row(self._tokenizer.encode(given, name) if isinstance(given, Chat) else given)
            row = Row(row.tokens[: self._longest(kept)]) if kept else row
        if row.was_cut and not cuts:
            message = f"{name} is past the model's `max_seq_length` of {self.max_length} tokens"
            raise TooLong(message, hint="shorten it, or leave out `truncate`")
        if len(row.tokens) > self._manifest.limits["context"]:
            raise self._too_long(f"{name} has {len(row.tokens)} tokens")
        if not row.tokens:
            raise InputError(f"{name} has no tokens")
        return row

    def encode_pair(self, query: str, text: str, name: str, kept: int | None, text_tokens: int | None) -> Row:
        """For a cross-encoder. The longer of the two is cut until they fit, and `text` to `text_tokens`."""
        longest = min(self._longest(kept or -1) or 0, self._own_length)
        tokenizer, most = self._tokenizer.loaded, LONGEST_TOKEN * longest
        query, text = query[:most], text[:most]
        with self._lock:
            if text_tokens and len(own := tokenizer(text, add_special_tokens=False).input_ids) > text_tokens:
                text = tokenizer.decode(own[:text_tokens])
            # In lists, since transformers takes an empty text by itself for none.
            pair = tokenizer([query], [text], truncation="longest_first", max_length=longest)
        if not 0 < len(tokens := pair.input_ids[0]) <= self._manifest.limits["context"]:
            raise InputError(f"{name} and the query have {len(tokens)} tokens, which the model cannot take")
        return Row(tokens, token_types=pair.get("token_type_ids", [()])[0])

    def _longest(self, kept: int | None) -> int | None:
        """-1 keeps as many as fit."""
        if not kept:
            return self.max_length
        context = self._manifest.limits["context"]
        return min(context if kept < 0 else kept, context, self.max_length or context)

    def inputs(self, rows: Sequence[Row], width: int) -> Values:
        prompts = np.array([np.arange(width) < row.prompt_length for row in rows], np.int32)
        padded = self._tokenizer.padded([row.tokens for row in rows], width)
        if any(row.token_types for row in rows):
            types = [[*row.token_types, *[0] * (width - len(row.tokens))] for row in rows]
            padded["token_type_ids"] = np.array(types)
        return text_inputs(self._manifest, padded | {PROMPT_MASK: prompts})

    def _prompt(self, name: str | None) -> str:
        prompts, name = self._settings.prompts, self._settings.default_prompt_name if name is None else name
        if name is not None and name not in prompts:
            hint = did_you_mean(name[:100], prompts) or f"it has {', '.join(prompts) or 'none'}"
            raise InputError(f"this model has no prompt `{name[:100]}`", hint=hint)
        return "" if name is None else prompts[name]

    def _of_text(self, text: str, prompt: str, name: str, longest: int | None) -> Row:
        """A text of any size costs no more than one that just fits."""
        context = self._manifest.limits["context"]
        most = LONGEST_TOKEN * min(context, longest or context)
        part = text[-most:] if self._tokenizer.loaded.truncation_side == "left" else text[:most]
        tokens = self._tokens(part, prompt, name)
        was_cut = longest is not None and len(tokens) > longest
        if len(text) > most and not was_cut:
            raise self._too_long(f"{name} has {len(text)} characters")
        if was_cut:
            tokens = self._tokens(part, prompt, name, truncation=True, max_length=longest)
            if ending := self._template_ending(prompt)[-len(tokens) :]:
                tokens[-len(ending) :] = ending
        return Row(tokens, self._prompt_length(prompt), was_cut)

    def _tokens(self, text: str, prompt: str, name: str, **options: object) -> list[int]:
        if (switches := self._settings.template_options) is None:
            options["add_special_tokens"] = self._settings.adds_special_tokens
            return self._tokenizer.encode(prompt + text, name, None, **options)
        answers = bool(switches.get("add_generation_prompt"))
        chat = replace(Chat.asking(text, prompt or None), variables=switches, awaits_answer=answers)
        return self._tokenizer.encode(chat, name, None, **options)

    def _template_ending(self, prompt: str) -> list[int]:
        """What a chat template puts after any text. A cut must keep it, as the last token may be pooled."""
        if (switches := self._settings.template_options) is None or not switches.get("restore_suffix", True):
            return []
        one, other = (self._tokens(text, prompt, "the prompt") for text in ("0", "1 2 3 4"))
        pairs = zip(reversed(one), reversed(other), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it."""
        if not prompt or self._settings.template_options is not None:
            return 0
        recorded = (self._manifest.weights.side_files or {}).values()
        excludes = any(isinstance(it, dict) and it.get("include_prompt") is False for it in recorded)
        if excludes and all(spec.name != PROMPT_MASK for spec in self._manifest.model.inputs):
            raise InputError("this bundle cannot leave a prompt out of its pooling", hint="export it again")
        tokens = self._tokens("", prompt, "the prompt")
        return len(tokens) - any(token in self._tokenizer.loaded.all_special_ids for token in tokens[-1:])

    def _max_length(self, files: SideFiles) -> int:
        positions = files.json("config.json").get("max_position_embeddings")
        own = int(self._tokenizer.loaded.model_max_length)
        return self._settings.max_length or (
            min(own, positions) if type(positions) is int and positions > 0 else own
        )

    def _lower_case(self) -> None:
        if backend := self._tokenizer.backend:
            others = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        else:
            self._tokenizer.loaded.do_lower_case = True

    def _too_long(self, what: str) -> TooLong:
        message = f"{what}, which is past the bundle's `limits.context` of {self._manifest.limits['context']}"
        return TooLong(message, hint="shorten it, or export with a larger limit")


def _settings_of(files: SideFiles) -> TextSettings:
    manifest = files.bundle.manifest
    embeds = any(spec.name == EMBEDDINGS for spec in manifest.model.outputs)
    if not embeds or MODULES not in (manifest.weights.side_files or ()):
        return TextSettings()
    try:
        return read_text_settings(files.json)
    except (msgspec.ValidationError, NotImplementedSetting) as error:
        message = f"cannot use the sentence-transformers settings of {files.location}: {error}"
        raise InputError(message, hint=RESTORE) from None
