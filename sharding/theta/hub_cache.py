"""File listings and headers of a Hub repository, kept so that a later run needs no network.

They lie in huggingface_hub's assets folder: one `HF_HOME` then holds all that offline use needs.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

Listing = tuple[str, frozenset[str]]  # a commit, and the names of its files

_SIZE_BYTES = 8
_DIGEST_BYTES = hashlib.sha256().digest_size


class HubCache:
    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._folder = Path(constants.HF_ASSETS_CACHE, "shardc", repository.replace("/", "--"), "headers")

    def listing(self, revision: str) -> Listing | None:
        data = self._load(f"listing {revision}")
        if data is None:
            return None
        commit, names = json.loads(data)
        return commit, frozenset(names)

    def save_listing(self, revision: str, commit: str, names: Iterable[str]) -> None:
        for alias in {revision, commit}:
            self._save(f"listing {alias}", json.dumps([commit, sorted(names)]).encode())

    def downloaded_listing(self, revision: str) -> Listing | None:
        """What another program, such as transformers, has downloaded of this revision."""
        config = try_to_load_from_cache(self._repository, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        snapshot = Path(config).parent
        names = frozenset(
            path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
        )
        return (snapshot.name, names) if any(name.endswith(".safetensors") for name in names) else None

    def head(self, commit: str, name: str) -> tuple[bytes, int] | None:
        """A file's bytes up to the end of its header, and its whole size."""
        data = self._load(f"head {commit} {name}")
        return (data[_SIZE_BYTES:], int.from_bytes(data[:_SIZE_BYTES])) if data else None

    def save_head(self, commit: str, name: str, head: bytes, size: int) -> None:
        self._save(f"head {commit} {name}", size.to_bytes(_SIZE_BYTES) + head)

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def _load(self, key: str) -> bytes | None:
        """An entry, unless it is absent or damaged."""
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == digest else None

    def _save(self, key: str, data: bytes) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            os.replace(draft, self._path(key))
        except OSError:  # a read-only or full cache only costs a request next time
            with suppress(OSError):
                draft.unlink()
