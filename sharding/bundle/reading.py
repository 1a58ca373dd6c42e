"""Opening a bundle, and checking its files against their hashes."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from sharding.bundle.manifest import MANIFEST, VERSION, Device, File, Manifest
from sharding.bundle.migrations import migrate
from sharding.bundle.repeats import MAX_UNFOLDED, unfold, unfold_experts, unfolded_count
from sharding.config.grammar import MAX_DEVICES
from sharding.errors import InputError
from sharding.ir.paging import PAGES, POOLS, SLOTS
from sharding.theta.checkpoint import open_source
from sharding.theta.quantizing import origin_of
from sharding.theta.source import HUB_PREFIX, Source

_COPY_AGAIN = "copy the bundle again, or export it again"


@dataclass(frozen=True)
class Bundle:
    """An exported folder, with its checked manifest."""

    folder: Path
    manifest: Manifest
    adapter: str | None = None  # to merge in place of the manifest's own
    source: Source | None = None  # on the hub; each file is downloaded into `folder` when it is first needed

    @property
    def packed(self) -> bool:
        """Whether it has archives, for all of its devices or for some."""
        return any(device.archive for device in self.manifest.devices)

    def archive_of(self, device: Device) -> File:
        if device.archive is None:
            packed = ", ".join(str(it.id) for it in self.manifest.devices if it.archive) or "none"
            raise InputError(
                f"{self.folder} holds no weights for device {device.id}; its packed devices are {packed}",
                hint="run each host's share under torchrun, or pack all the devices together",
            )
        return device.archive

    def checked(self, file: File) -> Path:
        """The path of a file of the bundle, once its content has the manifest's hash."""
        path = self.folder / file.name
        if self.source:
            self.source.file(file.name)
        if not path.is_file():
            raise InputError(f"{path} is missing from the bundle", hint=_COPY_AGAIN)
        if sha256_of(path) != file.sha256:
            raise InputError(f"{path} is damaged: its SHA-256 hash is not the manifest's", hint=_COPY_AGAIN)
        return path

    def resolve(self, written: str) -> Path:
        """Where a path in the manifest leads."""
        return Path(os.path.normpath(self.folder.resolve() / written))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_bundle(folder: str | Path, adapter: str | None = None) -> Bundle:
    """A folder, or hf://org/name[@revision]."""
    address, source = hub_address(folder), None
    if address:
        source, folder = _on_the_hub(address)
    folder = Path(folder)
    path = folder / MANIFEST
    if not path.is_file():
        raise _not_a_bundle(folder)
    folded = _parse(path)
    if unfolded_count(folded) > MAX_UNFOLDED:
        raise InputError(
            f"{path} describes over {MAX_UNFOLDED:,} tensors, which is the limit", hint=_COPY_AGAIN
        )
    manifest = migrate(unfold(folded))
    if fault := next(_faults(manifest), None):
        raise InputError(f"{path}: {fault}", hint=_COPY_AGAIN)
    return Bundle(folder, manifest, adapter, source)


def hub_address(location: str | Path) -> str | None:
    """Also of one that has been a `Path`, which keeps only one of the two slashes."""
    found = re.fullmatch("hf:/+(.*)", os.fspath(location), re.DOTALL)
    return HUB_PREFIX + found[1] if found else None


def holds_bundle(source: Source) -> bool:
    """Some checkpoints come with a manifest.json of their own."""
    return source.has(MANIFEST) and any(re.fullmatch(r"device\d+\.vmfb", it) for it in source.names())


def _on_the_hub(address: str) -> tuple[Source, Path]:
    source, _ = open_source(address)
    if (path := source.file(MANIFEST)) is None:
        hint = (
            f"`shardc push DIR {HUB_PREFIX}ORG/NAME` publishes one; a checkpoint goes in a config's `weights`"
        )
        raise InputError(f"{address} is not a bundle: it has no {MANIFEST}", hint=hint)
    for message in source.warnings:
        logging.getLogger("sharding.theta").warning(message)
    return source, path.parent


def _not_a_bundle(folder: Path) -> InputError:
    if folder.name == MANIFEST and folder.is_file():
        return InputError(f"{folder} is not a folder", hint=f"name the bundle's folder: {folder.parent}")
    reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
    return InputError(f"{folder} is not a bundle: {reason}", hint="`shardc export CONFIG -o DIR` makes one")


def _parse(path: Path) -> Manifest:
    try:
        document = json.loads(path.read_bytes())
        _check_version(path, document)
        return msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}", hint=_COPY_AGAIN) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}", hint=_COPY_AGAIN) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _check_version(path: Path, document: Any) -> None:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a shardc manifest: it has no valid `version`", hint=_COPY_AGAIN)
    if version > VERSION:
        raise InputError(
            f"{path} has version {version}, and this shardc reads up to version {VERSION}",
            hint=f"upgrade shardc to {document.get('shardc', 'a newer release')}, or export the model again",
        )


def _faults(manifest: Manifest) -> Iterator[str]:
    """What is wrong with a manifest whose fields all have the right types."""
    yield from _layout_faults(manifest)
    yield from _flow_faults(manifest)
    yield from _tensor_faults(manifest)


def _layout_faults(manifest: Manifest) -> Iterator[str]:
    devices, model = manifest.devices, manifest.model
    if not manifest.stages or not all(stage.devices for stage in manifest.groups):
        yield "it needs at least one stage, and a device in each"
    for id, count in Counter(device.id for device in devices).items():
        if count > 1:
            yield f"device {id} is listed {count} times"
    if not 1 <= manifest.replicas <= MAX_DEVICES:
        yield f"`replicas` is not from 1 to {MAX_DEVICES}"
    for experts in (stage.experts for stage in manifest.stages if stage.experts):
        for route in experts.routes:
            if len(route.edges) != len(experts.devices) + 1 or not experts.signature(route.function):
                yield f"the route `{route.function}` does not fit its expert devices"
    for file in manifest.all_files:
        if file.name in ("", ".", "..") or any(character in file.name for character in "/\\\0"):
            yield f"the file `{file.name}` is outside the bundle's folder"
    if model.kind == "decoder" and not (model.page_size and {"batch", "context"} <= set(manifest.limits)):
        yield "a decoder needs `model.page_size`, `limits.batch` and `limits.context`"


def _flow_faults(manifest: Manifest) -> Iterator[str]:
    model = manifest.model
    for function, given in model.functions.items():
        inputs, handed = {spec.name for spec in given}, set[str]()
        for index, stage in enumerate(manifest.stages):
            if signature := stage.signature(function):
                for name in (it.name for it in signature.arguments if it.name not in handed | inputs):
                    yield f"stage {index} takes `{name}`, which neither the inputs nor the stage before give"
                handed = {spec.name for spec in signature.results}
    for spec in model.outputs:
        if spec.name not in handed:
            yield f"the last stage does not give the output `{spec.name}`"


def _tensor_faults(manifest: Manifest) -> Iterator[str]:
    import ml_dtypes
    import numpy as np

    dtypes = {spec.dtype for spec in manifest.model.inputs}
    dtypes.update(spec.dtype for stage in manifest.stages for spec in stage.results)
    dtypes.update(stored.dtype for stored in manifest.weights.tensors.values())
    checked: set[object] = set()
    for device in manifest.devices:
        dtypes.update(tensor.dtype for tensors in (device.parameters, device.caches) for tensor in tensors)
        for piece in (piece for parameter in device.parameters for piece in parameter.pieces):
            if piece.experts and not piece.at:
                yield f"the experts of `{piece.key}` have no dimension to be stacked along"
            elif (piece.key, piece.experts) not in checked:
                checked.add((piece.key, piece.experts))
                keys = (it.key for it in unfold_experts([piece]))
                for key in (it for it in keys if not manifest.weights.tensors.keys() & {it, origin_of(it)}):
                    yield f"device {device.id} reads `{key}`, which is not among `weights.tensors`"
        for cache in device.caches:
            if next(iter(cache.shape), None) not in POOLS or not all(
                type(it) is int for it in cache.shape[1:]
            ):
                yield f"the shape of `{cache.name}` is not `{PAGES}` or `{SLOTS}`, and then numbers"
    for dtype in sorted(dtypes):
        if dtype not in np.sctypeDict and not isinstance(getattr(ml_dtypes, dtype, None), type):
            yield f"it has the unknown dtype `{dtype}`"
