"""File listings and headers of a Hub repository, kept so that a later run needs no network.

They lie in huggingface_hub's assets folder: one `HF_HOME` then holds all that offline use needs.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

from sharding.files import Store

Listing = tuple[str, frozenset[str]]  # a commit, and the names of its files

_SIZE_BYTES = 8


class HubCache:
    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._store = Store(
            Path(constants.HF_ASSETS_CACHE, "shardc", repository.replace("/", "--"), "headers")
        )

    def listing(self, revision: str) -> Listing | None:
        data = self._store.get(f"listing {revision}")
        if data is None:
            return None
        commit, names = json.loads(data)
        return commit, frozenset(names)

    def save_listing(self, revision: str, commit: str, names: Iterable[str]) -> None:
        for alias in {revision, commit}:
            self._store.put(f"listing {alias}", json.dumps([commit, sorted(names)]).encode())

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
        data = self._store.get(f"head {commit} {name}")
        return (data[_SIZE_BYTES:], int.from_bytes(data[:_SIZE_BYTES])) if data else None

    def save_head(self, commit: str, name: str, head: bytes, size: int) -> None:
        self._store.put(f"head {commit} {name}", size.to_bytes(_SIZE_BYTES) + head)
