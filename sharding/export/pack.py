"""`pack`: a bundle that carries its own weights, one archive for each device."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sharding.bundle import side_files
from sharding.bundle.archive import CHUNK_BYTES, archive_chunks, archive_size
from sharding.bundle.encoding import encode
from sharding.bundle.folder import check_destination, write_manifest, writing
from sharding.bundle.manifest import Device, File, Manifest
from sharding.bundle.progress import observe
from sharding.bundle.reading import Bundle
from sharding.bundle.reference import REFERENCE, carried_reference, other_weights, read_heading
from sharding.bundle.repeats import with_devices
from sharding.bundle.replicas import groups_by_device
from sharding.bundle.weights import fetch_for, fingerprint, local_files, tensor_of
from sharding.errors import InputError, ShardcError
from sharding.frontends.fit import weights_unless_packed
from sharding.theta import Dense, Theta
from sharding.theta.source import HUB_PREFIX


@dataclass(frozen=True)
class Content:
    size: int
    chunks: Callable[[], Iterable[bytes | memoryview]]


def pack(
    bundle: Bundle,
    destination: Path,
    weights: str | None = None,
    ids: Collection[int] | None = None,
    report: Callable[[str], None] = lambda step: None,
    warn: Callable[[str], None] = lambda message: None,
    reference: Path | None = None,
) -> int:
    """Write a bundle with the modules and weights of the devices `ids`, or of all, and give its size."""
    devices = _chosen(bundle, ids)
    theta = weights_unless_packed(bundle, weights)
    protect = [bundle.folder, *(local_files(theta) if theta is not None else ()), *filter(None, [reference])]
    heading = read_heading(reference, bundle) if reference else None
    if not reference and (carried := carried_reference(bundle)):
        reference = bundle.checked(carried) if theta is None else None
        if reference is None:
            warn("the bundle's reference is of its own weights, so it is left out; give one with --reference")
    check_destination(destination, protect)
    if theta is not None:
        observe(theta, devices, report, warn)
        for message in theta.checkpoint.warnings:
            warn(message)

    sources = side_files.SideFiles(bundle, theta)
    contents = {name: copy_of(path) for name in side_files.NAMES if (path := sources.path(name))}
    if reference:
        contents[REFERENCE] = copy_of(reference)
    for device in devices:
        contents[archive_name(device)] = _archive(bundle, theta, device)
        contents[device.module.name] = copy_of(bundle.checked(device.module))
    size = sum(content.size for content in contents.values()) + len(encode(bundle.manifest))

    with writing(destination, protect) as folder:
        check_room(folder, destination, size)
        if theta is not None:
            fetch_for(theta, devices)
        files = {}
        for name, content in contents.items():
            if name.endswith(".irpa"):
                report(f"writing {name}")
            files[name] = write_content(folder / name, content)
        manifest = relocated(bundle, theta, destination)
        if theta is not None:
            marked = replace(manifest.weights, fingerprint=fingerprint(theta, manifest.weights))
            manifest = replace(manifest, weights=marked)
        if heading and (note := other_weights(heading.weights, manifest.weights.fingerprint)):
            warn(note)
        write_manifest(folder, with_archives(manifest, files))
    return size


def _chosen(bundle: Bundle, ids: Collection[int] | None) -> list[Device]:
    """A replica's device stands for the one that it is a copy of."""
    originals = [device.id for device in bundle.manifest.devices] * bundle.manifest.replicas
    known = dict(zip(groups_by_device(bundle.manifest), originals, strict=True))
    if ids is None:
        ids = [device.id for device in bundle.manifest.devices if device.archive] or originals
    if unknown := sorted(set(ids).difference(known)):
        raise InputError(
            f"the bundle {bundle.folder} has no device {unknown[0]}",
            hint=f"its devices are {', '.join(map(str, sorted(known)))}",
        )
    return [device for device in bundle.manifest.devices if device.id in map(known.get, ids)]


def archive_name(device: Device) -> str:
    return f"device{device.id}.irpa"


def _archive(bundle: Bundle, theta: Theta | None, device: Device) -> Content:
    if theta is None:
        return copy_of(bundle.checked(bundle.archive_of(device)))
    return archive_of([tensor_of(theta, parameter) for parameter in device.parameters])


def archive_of(tensors: Sequence[Dense]) -> Content:
    tensors = sorted(tensors, key=lambda tensor: tensor.name)
    return Content(archive_size(tensors), partial(archive_chunks, tensors))


def holding(data: bytes) -> Content:
    return Content(len(data), lambda: [data])


def copy_of(path: Path) -> Content:
    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    return Content(path.stat().st_size, chunks)


def check_room(folder: Path, destination: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise ShardcError(
            f"not enough space for {destination}: it needs {size:,} bytes, and its disk has {free:,} free",
            hint="free some space, choose another disk with -o, or pack fewer devices with --devices",
        )


def write_content(path: Path, content: Content) -> File:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in content.chunks():
            digest.update(chunk)
            file.write(chunk)
    return File(path.name, digest.hexdigest())


def relocated(bundle: Bundle, theta: Theta | None, destination: Path) -> Manifest:
    """The manifest, with paths that lead from `destination` to the checkpoint in use and to the code."""

    def moved(written: str) -> str:
        if written.startswith(HUB_PREFIX) or os.path.isabs(written):
            return written
        return os.path.relpath(bundle.resolve(written), os.path.realpath(destination))

    manifest, model = bundle.manifest, bundle.manifest.model
    if model.factory and model.factory.source.endswith(".py"):
        model = replace(model, factory=replace(model.factory, source=moved(model.factory.source)))
    location, adapter = manifest.weights.location, manifest.weights.adapter
    if theta is not None:
        location = _location_of(theta.checkpoint.location, location, bundle)
        adapter = _location_of(theta.adapter.location, adapter, bundle) if theta.adapter else None
    weights = replace(
        manifest.weights, location=location and moved(location), adapter=adapter and moved(adapter)
    )
    return replace(manifest, model=model, weights=weights)


def with_archives(manifest: Manifest, files: dict[str, File]) -> Manifest:
    """It lists every device, packed here or not."""
    packed = with_devices(manifest, lambda it: replace(it, archive=files.get(archive_name(it))))
    return replace(
        packed, files=tuple(files[name] for name in (*side_files.NAMES, REFERENCE) if name in files)
    )


def _location_of(location: str, recorded: str | None, bundle: Bundle) -> str:
    """The checkpoint or adapter in use, which an option may have changed, as the bundle would name it."""
    if location.startswith(HUB_PREFIX) or location == recorded:
        return location
    return os.path.relpath(location, bundle.folder.resolve())
