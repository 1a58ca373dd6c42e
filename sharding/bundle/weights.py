"""The link from a bundle to its checkpoint: what was compiled in, and where each parameter's bytes are."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sharding.bundle.manifest import Device, Parameter, Stored, Weights
from sharding.bundle.reading import Bundle
from sharding.bundle.repeats import for_any_layer, unfold_experts
from sharding.files import key_of
from sharding.ir.outline import Outline
from sharding.theta import Dense, Lazy, Piece, Quantization, Quantized, Tensor, Theta, assemble
from sharding.theta.grouping import check_left_out
from sharding.theta.layout import row_major_strides
from sharding.theta.quantizing import QuantizedPart
from sharding.theta.source import HUB_PREFIX
from sharding.theta.storage import FileStorage, MemoryStorage

_SAMPLE_BYTES = 4096
_ADAPTER_DIGITS = 16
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
    for storage in (it for weight in outline.weights for it in weight.tensor.parts()["values"].storages):
        if isinstance(storage, QuantizedPart):
            key, recipe = storage.origin, storage.quantizer.recipe
            stored[key] = replace(
                stored[key], recipe=replace(recipe, gain=recipe.gain and for_any_layer(key, recipe.gain))
            )
    tensors, config = (
        {key: stored[key] for key in sorted(used)},
        json.dumps(without_bookkeeping(theta.config)),
    )
    beside = {name: theta.checkpoint.settings_in(name) for name in outline.side_files}
    ties, untied = dict(sorted(ties.items())), dict(theta.untied) or None
    return Weights(location, tensors, ties, config=config, side_files=beside or None, untied=untied)


def without_bookkeeping(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_bookkeeping(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _BOOKKEEPING
    }


def fetch_for(theta: Theta, devices: Iterable[Device]) -> None:
    """Download the files that these devices read, and no others."""
    keys = set[str]()
    for key in {it.key for own in devices for each in own.parameters for it in unfold_experts(each.pieces)}:
        keys |= {key} if (tensor := theta.tensor_named(key)) is None else tensor.stored_keys
    theta.checkpoint.fetch(keys)
    if theta.adapter:
        theta.adapter.fetch()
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
    locations, files = [theta.checkpoint.location], list(theta.checkpoint.files)
    if theta.adapter:
        locations.append(theta.adapter.location)
        files.append(theta.adapter.file)
    paths = [path for file in files if (path := file.locate())]
    return [*(Path(it) for it in locations if not it.startswith(HUB_PREFIX)), *paths]


def fingerprint(theta: Theta, weights: Weights) -> str:
    """Tells fine-tunes apart without reading them: a repository's `commit:`, or a `sample:` of files."""
    location, storages = theta.checkpoint.location, theta.checkpoint.storages
    adapter = f"+adapter:{theta.adapter.digest[:_ADAPTER_DIGITS]}" if theta.adapter else ""
    if location.startswith(HUB_PREFIX):
        return f"commit:{location.rpartition('@')[2]}{adapter}"
    digest = hashlib.sha256()
    for key in sorted(weights.tensors.keys() & storages.keys()):
        digest.update(next(Tensor.whole(storages[key]).chunks(_SAMPLE_BYTES), b""))
    return f"sample:{digest.hexdigest()}{adapter}"


def planned_identities(theta: Theta, side_files: Iterable[str]) -> dict[str, str]:
    """What a plan can know of its checkpoint and adapter: a hub's commit, or their headers and settings."""

    def identity(location: str, tensors: Iterable[FileStorage], *settings: object) -> str:
        if location.startswith(HUB_PREFIX):
            return location
        return f"headers:{key_of(sorted((it.key, it.dtype.name, it.shape) for it in tensors), *settings)}"

    checkpoint, adapter = theta.checkpoint, theta.adapter
    beside = {name: checkpoint.settings_in(name) for name in side_files}
    found = {
        "weights": identity(
            checkpoint.location, checkpoint.storages.values(), without_bookkeeping(theta.config), beside
        )
    }
    if adapter:
        found["adapter"] = identity(adapter.location, adapter.storages, adapter.scaling_settings)
    return found


def weights_identity(bundle: Bundle, theta: Theta | None) -> str | None:
    """The `fingerprint` of the weights that run: `theta`, or without one the bundle's archives."""
    weights = bundle.manifest.weights
    return weights.fingerprint if theta is None else fingerprint(theta, weights)


def _keys(tensor: Lazy) -> list[str]:
    storages = (it for it in tensor.storages if not isinstance(it, MemoryStorage))
    return [it.key if isinstance(it, FileStorage) else it.origin for it in storages]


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
