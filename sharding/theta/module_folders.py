"""Where a sentence-transformers checkpoint keeps its weights: each module has a folder of its own."""

import posixpath
import re
from collections.abc import Sequence

from sharding.theta.json_file import read_json_value
from sharding.theta.source import Header, Source, stays_inside

MODULES = "modules.json"
_MAX_BYTES = 100_000
_WEIGHTS = "model.safetensors"


def key_prefix(folder: str) -> str:
    """The keys of a module's file get this in front, as in `2_Dense.linear.weight`."""
    return re.sub(r"\W", "_", posixpath.normpath(folder))


def folders_of_modules(source: Source) -> list[str]:
    """In their order, the transformer's first. The top folder is "". The front ends check the file."""
    path = source.file(MODULES)
    listed = path and read_json_value(path, f"{source.location}/{MODULES}", _MAX_BYTES)
    folders = [it.get("path") for it in listed if isinstance(it, dict)] if isinstance(listed, list) else []
    return [it if isinstance(it, str) and stays_inside(it) else "" for it in folders]


def headers_of_modules(source: Source, folders: Sequence[str]) -> list[Header]:
    names = {f"{posixpath.normpath(folder)}/{_WEIGHTS}": key_prefix(folder) for folder in folders if folder}
    present = list(filter(source.has, names))
    return [
        (file, [storage._replace(key=f"{names[name]}.{storage.key}") for storage in storages])
        for name, (file, storages) in zip(present, source.headers(present), strict=True)
    ]
