"""Whether this machine and this IREE can run a bundle's modules at all."""

import math
import platform
import re
from collections.abc import Sequence
from importlib import metadata

import numpy as np

from sharding.bundle.manifest import Device, Manifest, Target
from sharding.errors import InputError, ShardcError
from sharding.targets import DRIVERS, check_tensor_size, host_features

_ARCHITECTURES = {"arm64": "aarch64", "amd64": "x86_64"}


def check_iree(manifest: Manifest) -> None:
    """IREE promises no compatibility of modules from one release to the next."""
    installed = metadata.version("iree-base-runtime")
    if _release(manifest.iree) != _release(installed):
        raise InputError(
            f"the bundle was compiled by IREE {manifest.iree}, which IREE {installed} cannot run",
            hint=f"`shardc upgrade DIR -o DIR2` compiles it again; or run it with shardc {manifest.shardc}",
        )


def _release(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:2]


def check_cpu(device: int, target: Target) -> None:
    """Code for another CPU would die of an illegal instruction."""
    if target.driver != DRIVERS["cpu"]:
        return
    machine = platform.machine().lower()
    machine = _ARCHITECTURES.get(machine, machine)
    if target.architecture != machine:
        fault = f"is compiled for {target.architecture}, but this machine is {machine}"
    elif lacking := sorted(set(target.features) - host_features()):
        fault = f"needs {', '.join(lacking)}, which this CPU lacks"
    else:
        return
    raise ShardcError(
        f"device {device} (target `{target.name}`) {fault}",
        hint="export again on this machine with `target: cpu`, or for a CPU that `shardc targets` lists",
    )


def check_sizes(device: Device, target: Target, cache_shapes: Sequence[Sequence[int]]) -> None:
    for cache, shape in zip(device.caches, cache_shapes, strict=True):
        size = math.prod(shape) * np.dtype(cache.dtype).itemsize
        hint = "ask for fewer or shorter rows, or export with more devices in a stage"
        check_tensor_size(target.driver, f"`{cache.name}` of device {device.id}", size, hint)
