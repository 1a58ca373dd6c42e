"""A repository on the Hugging Face Hub as a source, pinned to one commit. Only `fetch` downloads weights."""

import posixpath
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import FileMetadataError, HfUriError, HFValidationError
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    parse_hf_uri,
    validate_repo_id,
)

from sharding.errors import InputError, ShardcError, did_you_mean
from sharding.theta.header import PROBE_BYTES, header_end, parse_header
from sharding.theta.hub_cache import HubCache
from sharding.theta.hub_errors import UnreachableError, explained
from sharding.theta.source import HUB_PREFIX, Header, read_head, stays_inside
from sharding.theta.storage import WeightFile

_CONNECTIONS = 16
_RETRIES = 5  # the library's own number


class Repository:
    def __init__(self, repository: str, revision: str, address: str) -> None:
        self._id, self._folder = repository, ""
        self._cache = HubCache(self._id)
        self.warnings: tuple[str, ...] = ()
        self._commit, self._names = self._pin(address, revision)

    @property
    def location(self) -> str:
        return f"{HUB_PREFIX}{self._id}@{self._commit}/{self._folder}".removesuffix("/")

    def within(self, folder: str) -> "Repository":
        inner, prefix = copy(self), f"{posixpath.normpath(folder)}/"
        inner._folder = self._folder + prefix
        inner._names = frozenset(it.removeprefix(prefix) for it in self._names if it.startswith(prefix))
        return inner

    def entry_at(self, path: str) -> tuple["Repository", str | None]:
        """The folder at `path`; for a file, its folder and its name."""
        if not path:
            return self, None
        if self.has(path):
            folder, name = posixpath.split(path)
            return self.within(folder) if folder else self, name
        if not (inner := self.within(path))._names:
            near = did_you_mean(path, {*self._names, *map(posixpath.dirname, self._names)})
            raise InputError(f"{self.location} has no folder or file `{path}`", hint=near)
        return inner, None

    def names(self) -> Collection[str]:
        return [name for name in self._names if "/" not in name]

    def has(self, name: str) -> bool:
        return name in self._names

    def file(self, name: str) -> Path | None:
        if not self.has(name):
            return None
        with explained(f"{self.location}/{name}"):
            return Path(hf_hub_download(self._id, self._folder + name, revision=self._commit))

    def headers(self, names: Sequence[str]) -> list[Header]:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(self._header, names))

    def fetch(self, names: Sequence[str]) -> None:
        for name in names:  # in turn, so that Ctrl-C is not left waiting for other threads' downloads
            self.file(name)

    def _pin(self, address: str, revision: str) -> tuple[str, frozenset[str]]:
        """The commit that `revision` means now, and its files."""
        known = self._cache.listing(revision)
        if known and known[0] == revision:  # a commit never changes
            return known
        try:
            with explained(address):
                info = _describe(self._id, revision, retries=1 if known else _RETRIES)
        except UnreachableError as error:
            known = known or self._cache.downloaded_listing(revision)
            if known is None:
                raise
            if not constants.is_offline_mode():
                self.warnings = (f"{error.message}; using the cached commit {known[0]}",)
            return known
        names = frozenset(filter(stays_inside, (file.rfilename for file in info.siblings)))
        self._cache.save_listing(revision, info.sha, names)
        return info.sha, names

    def _downloaded(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self._id, self._folder + name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def _header(self, name: str) -> Header:
        where = f"{self.location}/{name}"
        if path := self._downloaded(name):
            head, status = read_head(path)
            size = status.st_size
        elif known := self._cache.head(self._commit, self._folder + name):
            head, size = known
        else:
            with explained(where):
                probe, size = self._first_bytes(name, PROBE_BYTES)
                head, size = self._first_bytes(name, header_end(probe, size, where))
            self._cache.save_head(self._commit, self._folder + name, head, size)
        file = WeightFile(name, where, size, partial(self._downloaded, name))
        return file, parse_header(head, file, where)

    def _first_bytes(self, name: str, count: int) -> tuple[bytes, int]:
        """The start of a file, and its whole size."""
        return _request_start(hf_hub_url(self._id, self._folder + name, revision=self._commit), count)


class _Sibling(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40}$")]
    siblings: tuple[_Sibling, ...] = ()


def _describe(repository: str, revision: str, retries: int) -> _Revision:
    """`model_info` gives up at the first refusal. Without a connection, so does this."""
    url = f"{constants.ENDPOINT}/api/models/{repository}/revision/{quote(revision, safe='')}"
    options: dict[str, Any] = {"headers": build_hf_headers(), "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    reply = http_backoff("GET", url, max_retries=retries, retry_on_exceptions=(), **options)
    hf_raise_for_status(reply)
    try:
        return msgspec.json.decode(reply.content, type=_Revision)
    except msgspec.DecodeError:
        raise FileMetadataError("its answer names no commit") from None


def _request_start(url: str, count: int) -> tuple[bytes, int]:
    # `get_safetensors_metadata` drops the header's length and duplicate keys, and checks nothing.
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
        if reply.status_code == 416:  # an empty file has no first byte
            return b"", 0
        hf_raise_for_status(reply)
        size = reply.headers.get("Content-Range" if reply.status_code == 206 else "Content-Length", "")
        size = size.rpartition("/")[2]
        data = bytearray()
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) > count:  # a mirror may ignore the range and send the whole file
                break
    if not size.isdecimal() or len(data) < min(count, int(size)):
        raise FileMetadataError("its answer is not the range of bytes that was asked for")
    return bytes(data[:count]), int(size)


def open_address(address: str) -> tuple[Repository, str | None]:
    """The folder that an address names, and the file in it if it names one."""
    failures = []
    for repository, revision, path in _readings(address):
        try:
            return Repository(repository, revision, address).entry_at(path)
        except ShardcError as error:
            failures.append(error)
    hint = f"write {HUB_PREFIX}org/name, {HUB_PREFIX}org/name@revision or {HUB_PREFIX}org/name/folder"
    raise (
        failures[0]
        if failures
        else InputError(f"{address} is not the address of a repository of a model", hint=hint)
    )


def _readings(address: str) -> list[tuple[str, str, str]]:
    """A repository, a revision and a path. huggingface_hub's reading comes first.

    It knows no repository without an organization, and no branch with a plain `/` in its name.
    """
    address, readings = address.rstrip("/"), []
    with suppress(HfUriError):
        if (uri := parse_hf_uri(address)).type != "model":
            return []
        readings.append((uri.id, uri.revision or "main", uri.path_in_repo))
    name, at, revision = address.removeprefix(HUB_PREFIX).partition("@")
    with suppress(HFValidationError):
        validate_repo_id(name)
        if not re.match("[0-9a-f]{40}/", revision):
            readings.append((name, revision if at else "main", ""))
    return [it for it in dict.fromkeys(readings) if stays_inside(it[1]) and stays_inside(it[2] or "any")]
