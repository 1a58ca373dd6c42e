"""The link from a bundle to its checkpoint: what was compiled in, and where each parameter's bytes are."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sharding.bundle.manifest import Device, Parameter, Stored, Weights
from sharding.bundle.repeats import unfold_experts
from sharding.ir.outline import Outline
from sharding.theta import Dense, Lazy, Piece, Quantization, Quantized, Tensor, Theta, assemble
from sharding.theta.grouping import check_left_out
from sharding.theta.layout import row_major_strides
from sharding.theta.source import HUB_PREFIX
from sharding.theta.storage import FileStorage, MemoryStorage

_SAMPLE_BYTES = 4096
# What saving a checkpoint again rewrites in config.json, and no model reads.
_BOOKKEEPING = ("transformers_version", "_name_or_path")


def describe_weights(theta: Theta, outline: Outline, location: str | None) -> Weights:
    """The stored tensors that the model reads, and which of its weights share them."""
    used = {key for weight in outline.weights for key in _keys(weight.tensor)}
    readers: dict[str, list[str]] = {}
    for weight in outline.weights:
        if not weight.stacked:
            readers.setdefault(min(_keys(weight.tensor)), []).append(weight.name)
    ties = {
        name: key
        for key, names in readers.items()
        # The key's own weight is the one whose name it ends like; prefixes such as `model.` come and go.
        for name in sorted(names, key=lambda name: (not _same_but_for_prefix(name, key), name))[1:]
        if name not in outline.stored_twice
    }
    stored = describe_stored(theta)
    tensors, config = (
        {key: stored[key] for key in sorted(used)},
        json.dumps(without_bookkeeping(theta.config)),
    )
    beside = {name: theta.checkpoint.settings_in(name) for name in outline.side_files}
    return Weights(location, tensors, dict(sorted(ties.items())), config=config, side_files=beside or None)


def without_bookkeeping(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_bookkeeping(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _BOOKKEEPING
    }


def fetch_for(theta: Theta, devices: Iterable[Device]) -> None:
    """Download the files that these devices read, and no others."""
    keys = {
        piece.key
        for device in devices
        for parameter in device.parameters
        for piece in unfold_experts(parameter.pieces)
    }
    theta.checkpoint.fetch(keys)
    held = [it for it in theta.values() if isinstance(it, Quantized) and it.parts()["values"].name in keys]
    check_left_out(held, keys, theta.stored, theta.checkpoint)


def tensor_of(theta: Theta, parameter: Parameter) -> Dense:
    if parameter.values is not None:
        return table_of(parameter)
    pieces = [Piece(piece.key, piece.ranges, piece.at) for piece in unfold_experts(parameter.pieces)]
    return assemble(theta, parameter.name, parameter.shape, np.dtype(parameter.dtype), pieces)


def table_of(parameter: Parameter) -> Tensor:
    table = np.array(parameter.values, parameter.dtype).reshape(parameter.shape)
    return Tensor(
        parameter.name, table.shape, table.dtype, MemoryStorage(table), row_major_strides(table.shape)
    )


def local_files(theta: Theta) -> list[Path]:
    """What must never be written to: the checkpoint's folder or entry file, and its weight files."""
    location = theta.checkpoint.location
    paths = [path for file in theta.checkpoint.files if (path := file.locate())]
    return paths if location.startswith(HUB_PREFIX) else [Path(location), *paths]


def fingerprint(theta: Theta, weights: Weights) -> str:
    """Tells fine-tunes apart without reading them: a repository's `commit:`, or a `sample:` of files."""
    location = theta.checkpoint.location
    if location.startswith(HUB_PREFIX):
        return f"commit:{location.rpartition('@')[2]}"
    digest = hashlib.sha256()
    for key in sorted(weights.tensors):
        digest.update(next(theta.stored[key].chunks(_SAMPLE_BYTES), b""))
    return f"sample:{digest.hexdigest()}"


def _keys(tensor: Lazy) -> list[str]:
    return [storage.key for storage in tensor.storages if isinstance(storage, FileStorage)]


def _same_but_for_prefix(name: str, key: str) -> bool:
    return f".{name}".endswith(f".{key}") or f".{key}".endswith(f".{name}")


def describe_stored(theta: Theta) -> dict[str, Stored]:
    formats = {
        key: _describe(tensor.quantization)
        for tensor in theta.values()
        if isinstance(tensor, Quantized)
        for key in _keys(tensor)
    }
    return {key: Stored(it.dtype.name, it.shape, formats.get(key)) for key, it in theta.stored.items()}


def _describe(quantization: Quantization) -> str:
    rows, columns = quantization.block
    return f"{quantization.kind} {rows}x{columns}{' in activation order' * bool(quantization.groups)}"
