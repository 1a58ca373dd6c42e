"""Whether this machine and this IREE can run a bundle's modules at all."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata

import numpy as np

from sharding.bundle.manifest import Device, Manifest, Target
from sharding.errors import InputError, ShardcError
from sharding.targets import AMX_FEATURES, ASK_FOR_TILES, DRIVERS, check_tensor_size, host_features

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
    elif set(AMX_FEATURES) <= set(target.features) and (refusal := _ask_for_tiles()):
        raise ShardcError(
            f"device {device} (target `{target.name}`) uses AMX, but Linux refuses its registers: {refusal}",
            hint="that takes Linux 5.16 or later, and a sandbox that allows `arch_prctl`;"
            " or export without AMX, with `target: cpu:icelake-server`",
        )
    else:
        return
    raise ShardcError(
        f"device {device} (target `{target.name}`) {fault}",
        hint="export again on this machine with `target: cpu`, or for a CPU that `shardc targets` lists",
    )


def _ask_for_tiles() -> str | None:
    """The module asks too, but it could only die of a refusal."""
    failed = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, ASK_FOR_TILES))
    return os.strerror(ctypes.get_errno()) if failed else None


def check_sizes(device: Device, target: Target, cache_shapes: Sequence[Sequence[int]]) -> None:
    for cache, shape in zip(device.caches, cache_shapes, strict=True):
        size = math.prod(shape) * np.dtype(cache.dtype).itemsize
        hint = "ask for fewer or shorter rows, or export with more devices in a stage"
        check_tensor_size(target.driver, f"`{cache.name}` of device {device.id}", size, hint)
