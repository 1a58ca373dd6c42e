"""A checkpoint's tokenizer as transformers assembles it, kept in the cache so that a run need not wait."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from sharding.cache import CompileCache, code_digest
from sharding.errors import InputError, ShardcError
from sharding.files import key_of

GIVE_IDS = "give ids with --tokens"
# With torch in sight, transformers would import it, which takes longer than all the rest.
_WITHOUT_TORCH = f"import sys; sys.modules['torch'] = None; import {__name__} as it; it.assemble_piped()"


class SavedTokenizer(msgspec.Struct, frozen=True):
    backend: str | None  # the JSON of a `tokenizers.Tokenizer`; a few tokenizers are written in Python
    encodes: bool  # whether the backend alone gives transformers' ids
    decodes: bool  # and its text
    special_tokens: dict[str, str]  # by role, such as `eos_token`
    role_ids: dict[str, int]
    special_ids: frozenset[int]  # those that a text leaves out
    templates: dict[str, str]  # by name: `default`, `tool_use`


def saved_tokenizer(files: Mapping[str, Path], location: str) -> SavedTokenizer:
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    cache, key = CompileCache(), key_of("tokenizer", digests, code_digest("transformers", "tokenizers"))
    if (data := cache.get(key)) is None:
        data = (_assemble if "transformers" in sys.modules else _assemble_elsewhere)(files, location)
        cache.put(key, data)
    return msgspec.msgpack.decode(data, type=SavedTokenizer)


def live_tokenizer(files: Mapping[str, Path], location: str) -> Any:
    """transformers' own object, for what a backend cannot do alone."""
    from sharding.frontends.transformers.tokenizer import load_tokenizer

    return load_tokenizer(files, location)


def live_processor(files: Mapping[str, Path], location: str, model_type: str) -> Any:
    from sharding.frontends.transformers.processor import load_processor

    return load_processor(files, location, model_type)


def _assemble(files: Mapping[str, Path], location: str) -> bytes:
    from sharding.frontends.transformers.tokenizer import describe_tokenizer

    return msgspec.msgpack.encode(describe_tokenizer(live_tokenizer(files, location)))


def _assemble_elsewhere(files: Mapping[str, Path], location: str) -> bytes:
    done = subprocess.run(
        [sys.executable, "-P", "-c", _WITHOUT_TORCH, location, *(f"{n}={p}" for n, p in files.items())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode == InputError.status:
        raise InputError(last_words, hint=GIVE_IDS)
    if done.returncode:
        raise ShardcError(f"cannot load the tokenizer of {location}: {last_words or done.returncode}")
    return done.stdout


def assemble_piped() -> None:
    """The other end of `_assemble_elsewhere`."""
    location, *named = sys.argv[1:]
    files = {name: Path(path) for name, _, path in (it.partition("=") for it in named)}
    pipe, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        pipe.write(_assemble(files, location))
        pipe.flush()
    except InputError as error:
        print(error.message)
        sys.exit(error.status)
