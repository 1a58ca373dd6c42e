"""The link from a bundle to its checkpoint: what was compiled in, and whether a checkpoint still fits it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sharding.bundle.manifest import Device, Manifest, Parameter, Stored, Weights
from sharding.bundle.reading import Bundle
from sharding.errors import InputError
from sharding.models.settings import read_settings
from sharding.plan.binding import outline_family
from sharding.plan.outline import Outline
from sharding.theta import Dense, Lazy, Piece, Quantized, Tensor, Theta, assemble, load_theta
from sharding.theta.layout import row_major_strides
from sharding.theta.source import HUB_PREFIX
from sharding.theta.storage import FileStorage, MemoryStorage

_SAMPLE_BYTES = 4096
_EXPORT_AGAIN = "a bundle runs fine-tunes of the model that it was exported from; export any other model anew"
# What saving a checkpoint again rewrites in config.json, and no model reads.
_BOOKKEEPING = ("transformers_version", "_name_or_path")
_ABSENT = object()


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
    }
    stored = _describe_stored(theta)
    return Weights(location, {key: stored[key] for key in sorted(used)}, dict(sorted(ties.items())))


def open_weights(bundle: Bundle, override: str | None) -> Theta:
    """The bundle's checkpoint, or `override`, once it is known to be of the model that was compiled."""
    theta = load_theta(override) if override is not None else _load_recorded(bundle)
    if difference := next(_differences(bundle.manifest, theta), None):
        raise InputError(
            f"{theta.checkpoint.location} does not fit the bundle {bundle.folder}: {difference}",
            hint=_EXPORT_AGAIN,
        )
    return theta


def weights_unless_packed(bundle: Bundle, override: str | None) -> Theta | None:
    """None where the bundle's own archives are to be used."""
    return None if bundle.packed and override is None else open_weights(bundle, override)


def fetch_for(theta: Theta, devices: Iterable[Device]) -> None:
    """Download the files that these devices read, and no others."""
    theta.checkpoint.fetch(
        {piece.key for device in devices for parameter in device.parameters for piece in parameter.pieces}
    )


def tensor_of(theta: Theta, parameter: Parameter) -> Dense:
    name, shape, dtype = parameter.name, parameter.shape, np.dtype(parameter.dtype)
    if parameter.values is None:
        pieces = [Piece(piece.key, piece.ranges, piece.at) for piece in parameter.pieces]
        return assemble(theta, name, shape, dtype, pieces)
    table = np.array(parameter.values, dtype).reshape(shape)
    return Tensor(name, shape, dtype, MemoryStorage(table), row_major_strides(shape))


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


def _describe_stored(theta: Theta) -> dict[str, Stored]:
    formats = {
        key: "{} {}x{}".format(tensor.quantization.kind, *tensor.quantization.block)
        for tensor in theta.values()
        if isinstance(tensor, Quantized)
        for key in _keys(tensor)
    }
    return {key: Stored(it.dtype.name, it.shape, formats.get(key)) for key, it in theta.stored.items()}


def _load_recorded(bundle: Bundle) -> Theta:
    location, hint = bundle.manifest.weights.location, "give its place with --weights"
    if location is None:
        raise InputError(f"the bundle {bundle.folder} names no checkpoint", hint=hint)
    if location.startswith(HUB_PREFIX):
        return load_theta(location)
    path = bundle.resolve(location)
    if not path.exists():
        raise InputError(f"the checkpoint of the bundle {bundle.folder} is no longer at {path}", hint=hint)
    return load_theta(path)


def _differences(manifest: Manifest, theta: Theta) -> Iterator[str]:
    weights, stored = manifest.weights, _describe_stored(theta)
    yield from _tensor_differences(weights.tensors, stored)
    if manifest.model.factory:
        yield from _setting_differences(manifest.model.settings, theta.config)
        for name in sorted(weights.ties.keys() & stored.keys() - weights.tensors.keys()):
            yield f"it stores `{name}`, which was tied to `{weights.ties[name]}`"
        return
    settings = read_settings(theta.config, theta.checkpoint.config_position).as_json()
    found = describe_weights(theta, outline_family(theta), None)
    for name in sorted({*weights.ties, *found.ties}):
        if weights.ties.get(name) != found.ties.get(name):
            yield f"`{name}` is {_tie(found, name)}, but was {_tie(weights, name)}"
    # A later release knows more settings than the bundle recorded.
    known = {name: it for name, it in settings.items() if name in manifest.model.settings}
    yield from _setting_differences(manifest.model.settings, json.loads(json.dumps(known)))
    for key in sorted(found.tensors.keys() - weights.tensors.keys()):
        yield f"it needs `{key}`, which the modules do not read"


def _tie(weights: Weights, name: str) -> str:
    return f"tied to `{weights.ties[name]}`" if name in weights.ties else "a weight of its own"


def _tensor_differences(compiled: Mapping[str, Stored], stored: Mapping[str, Stored]) -> Iterator[str]:
    for key, wanted in compiled.items():
        found = stored.get(key)
        if found is None:
            yield f"it has no tensor `{key}`"
        elif found.shape != wanted.shape:
            yield f"`{key}` has shape {list(found.shape)}, but had {list(wanted.shape)}"
        elif found.dtype != wanted.dtype:
            yield f"`{key}` is {found.dtype}, but was {wanted.dtype}"
        elif found.quantization != wanted.quantization:
            yield f"`{key}` has quantization {found.quantization}, but had {wanted.quantization}"


def _setting_differences(
    compiled: Mapping[str, Any], found: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name in sorted({*compiled, *found}.difference(_BOOKKEEPING)):
        old, new = compiled.get(name, _ABSENT), found.get(name, _ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _setting_differences(old, new, f"{prefix}{name}.")
        elif old != new and _shown(old) != _shown(new):  # NaN is unequal to itself
            yield f"the setting `{prefix}{name}` is {_shown(new)}, but was {_shown(old)}"


def _shown(setting: Any) -> str:
    return "absent" if setting is _ABSENT else json.dumps(setting, sort_keys=True)
