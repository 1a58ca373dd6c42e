"""Which files of a source are the weights, and whether they agree with their index."""

import posixpath
import re
from dataclasses import dataclass
from typing import Any

from sharding.errors import InputError
from sharding.theta.header import CONVERT_HINT
from sharding.theta.json_file import JsonFile, read_json_file
from sharding.theta.source import Header, Source, stays_inside

MAX_INDEX_BYTES = 100_000_000

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_model.safetensors"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npz")
_NUMBERED = re.compile(r".*-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors")
_AGAIN_HINT = "the index and the files may be of different revisions; download the checkpoint again"


@dataclass(frozen=True)
class Found:
    headers: list[Header]
    warnings: tuple[str, ...] = ()


def read_entry(source: Source, name: str) -> Found:
    """The weights that one file stands for: itself, or the files that it is the index of."""
    if name.endswith(".json"):
        return Found(_Index(source, _read_index(source, name)).headers())
    return Found(source.headers([name]))


def discover(source: Source, config: dict[str, Any]) -> Found:
    """The weights of a folder or repository."""
    chosen = config.get("transformers_weights")
    if chosen is not None:
        if not (isinstance(chosen, str) and stays_inside(chosen) and source.has(chosen)):
            raise InputError(
                f"`transformers_weights` in config.json names `{chosen}`, which is not in {source.location}",
                hint="correct that setting or remove it",
            )
        return read_entry(source, chosen)
    if source.has(_INDEX) and source.has(_SINGLE):
        return _index_or_single(source)
    return read_entry(source, next(filter(source.has, (_INDEX, _SINGLE)), None) or _only_candidate(source))


def _index_or_single(source: Source) -> Found:
    # Saving into a used folder leaves the old index or the old single file, but removes old numbered files.
    try:
        document = _read_index(source, _INDEX)
    except InputError as error:
        return Found(source.headers([_SINGLE]), (f"{error.message}; reading {_SINGLE} instead",))
    index = _Index(source, document)
    if _SINGLE in index.files:
        return Found(index.headers())
    if all(map(source.has, index.files)):
        return Found(index.headers(), (f"following {document.where}; transformers would read {_SINGLE}",))
    stale = f"{document.where} lists files that are not there; reading {_SINGLE} instead"
    return Found(source.headers([_SINGLE]), (stale,))


def _only_candidate(source: Source) -> str:
    names = sorted(name for name in source.names() if not name.startswith("."))
    indexes = [name for name in names if ".safetensors.index." in name and name.endswith(".json")]
    candidates = indexes or [name for name in names if name.endswith(".safetensors") and name != _ADAPTER]
    if any(map(_NUMBERED.fullmatch, candidates)):
        raise InputError(
            f"{source.location} has numbered files such as {candidates[0]}, but no {_INDEX}",
            hint="download the index too",
        )
    if len(candidates) > 1:
        raise InputError(
            f"{source.location} has no {_SINGLE}, and several files could be the weights: "
            + ", ".join(candidates[:5]),
            hint="give the path of the one to use",
        )
    if candidates:
        return candidates[0]
    if _ADAPTER in names:
        raise InputError(
            f"{source.location} holds an adapter, not a whole model",
            hint="give its base model as the weights, and merge this with `adapter` or --adapter",
        )
    if others := [name for name in names if name.endswith(_OTHER_FORMATS)]:
        raise InputError(f"{source.location} has {others[0]}, but no safetensors weights", hint=CONVERT_HINT)
    raise InputError(
        f"{source.location} has no safetensors weights",
        hint=f"give the folder that holds {_SINGLE} or {_INDEX}",
    )


class _Index:
    def __init__(self, source: Source, document: JsonFile) -> None:
        self._source, self._json = source, document
        self._file_of = _file_of(document)
        self.files = sorted(set(self._file_of.values()))

    def headers(self) -> list[Header]:
        for name in self.files:
            if not self._source.has(name):
                key = next(key for key, file_name in self._file_of.items() if file_name == name)
                raise self._disagreement(key, "which does not exist")
        headers = self._source.headers(self.files)
        found: dict[str, str] = {}
        for file, storages in headers:
            for storage in storages:
                if found.setdefault(storage.key, file.name) != file.name:
                    raise InputError(
                        f"`{storage.key}` is in both {found[storage.key]} and {file.name} "
                        f"of {self._source.location}",
                        hint=_AGAIN_HINT,
                    )
        for key, file_name in self._file_of.items():
            if found.get(key) != file_name:
                raise self._disagreement(key, f"but it is in {found.get(key, 'none of the files')}")
        return headers

    def _disagreement(self, key: str, fact: str) -> InputError:
        return InputError(
            f"{self._json.where} puts `{key}` in {self._file_of[key]}, {fact}",
            at=self._json.position(key),
            hint=_AGAIN_HINT,
        )


def _read_index(source: Source, name: str) -> JsonFile:
    where, path = f"{source.location}/{name}", source.file(name)
    if path is None:
        raise InputError(f"{where} does not exist")
    index = read_json_file(path, where, MAX_INDEX_BYTES)
    file_of = index.data.get("weight_map")
    if (
        not file_of
        or not isinstance(file_of, dict)
        or not all(type(name) is str for name in file_of.values())
    ):
        raise InputError(
            f"{index.where} is not a safetensors index: it needs a `weight_map` from keys to file names",
            at=index.position("weight_map"),
            hint="give the checkpoint's folder, a .safetensors file or its .safetensors.index.json",
        )
    return index


def _file_of(index: JsonFile) -> dict[str, str]:
    """The file of each key."""
    file_of = index.data["weight_map"]
    keys = {name: key for key, name in file_of.items()}
    for name, key in keys.items():
        if not stays_inside(name):
            raise InputError(
                f"{index.where} puts `{key}` in {name!r}, which is outside its folder",
                at=index.position(key),
                hint="an index may name only files in or below its own folder",
            )
    plain = {name: posixpath.normpath(name) for name in keys}
    return {key: plain[name] for key, name in file_of.items()}
