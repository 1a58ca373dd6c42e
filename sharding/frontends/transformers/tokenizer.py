"""A checkpoint's tokenizer, as transformers loads it. This needs no torch."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from sharding.errors import InputError
from sharding.frontends.tokenizing import GIVE_IDS, SavedTokenizer
from sharding.frontends.transformers.loading.settings import quieten

_ENCODING = ("__call__", "encode", "_encode_plus", "apply_chat_template")
_DECODING = ("decode", "_decode")


@contextmanager
def copied(files: Mapping[str, Path]) -> Iterator[str]:
    """A folder with these files alone, so that transformers finds no code."""
    quieten()
    with tempfile.TemporaryDirectory(prefix="shardc-") as folder:
        for name, path in files.items():
            shutil.copyfile(path, Path(folder, name))
        yield folder


def load_tokenizer(files: Mapping[str, Path], location: str) -> Any:
    with copied(files) as folder:
        try:
            return _load(folder)
        except Exception as error:  # each tokenizer class fails in its own way
            cause = " ".join(str(error).replace(folder, location).split())[:300]
            raise InputError(
                f"transformers cannot load the tokenizer of {location}: {cause}", hint=GIVE_IDS
            ) from None


def _load(folder: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:
        if not Path(folder, "tokenizer.json").exists():
            raise
    # The settings name no class, or the checkpoint's own code, which is never run.
    return transformers.TokenizersBackend.from_pretrained(folder)


def describe_tokenizer(tokenizer: Any) -> SavedTokenizer:
    roles = {role: it for role, it in tokenizer.special_tokens_map.items() if isinstance(it, str)}
    ids = {role: tokenizer.convert_tokens_to_ids(word) for role, word in roles.items()}
    templates = tokenizer.chat_template or {}
    backend = tokenizer.backend_tokenizer if isinstance(tokenizer, transformers.TokenizersBackend) else None
    if backend is None:
        special = tokenizer.all_special_ids
    else:
        backend.no_truncation()  # a prompt that is too long is refused, never cut
        backend.no_padding()
        special = [id for id, token in backend.get_added_tokens_decoder().items() if token.special]
    return SavedTokenizer(
        backend=None if backend is None else backend.to_str(),
        encodes=_inherits(tokenizer, _ENCODING)
        and not (tokenizer.split_special_tokens or tokenizer.sanitize_control_tokens),
        decodes=_inherits(tokenizer, _DECODING) and not _tidies_spaces(tokenizer),
        special_tokens=roles,
        role_ids={role: id for role, id in ids.items() if id is not None},
        special_ids=frozenset(special),
        templates={"default": templates} if isinstance(templates, str) else templates,
    )


def _inherits(tokenizer: Any, methods: tuple[str, ...]) -> bool:
    plain = transformers.TokenizersBackend
    return isinstance(tokenizer, plain) and all(
        getattr(type(tokenizer), name) is getattr(plain, name) for name in methods
    )


def _tidies_spaces(tokenizer: Any) -> bool:
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))
