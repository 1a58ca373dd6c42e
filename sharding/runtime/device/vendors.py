"""NVIDIA's and AMD's libraries: finding them for IREE, and the little that shardc asks of them itself."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sharding.errors import ShardcError
from sharding.runtime.device.library_alias import load_alias


@dataclass(frozen=True)
class Library:
    name: str  # the only one that IREE looks for; it comes with a toolkit, not with a driver or from pip
    versions: tuple[int, ...]
    packaged_in: tuple[str, ...] = ()  # folders of pip's packages

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name}.{version}" for version in self.versions)]


@dataclass(frozen=True)
class Vendor:
    prefix: str  # of the driver's functions
    driver: Library
    collectives: Library
    collectives_name: str
    driver_hint: str


_ROCM_PACKAGES = ("torch/lib", "_rocm_sdk_core/lib", "/opt/rocm/lib")

VENDORS = {
    "cuda": Vendor(
        "cu",
        Library("libcuda.so", (1,)),
        Library("libnccl.so", (2,), ("nvidia/nccl/lib",)),
        "NCCL",
        "install NVIDIA's driver; a container must also be given the cards, as by `docker run --gpus all`",
    ),
    "hip": Vendor(
        "hip",
        Library("libamdhip64.so", (7, 6), _ROCM_PACKAGES),
        Library("librccl.so", (1,), _ROCM_PACKAGES),
        "RCCL",
        "install ROCm, or name its `lib` folder in LD_LIBRARY_PATH",
    ),
}


@cache
def load(library: Library) -> ctypes.CDLL | None:
    """Afterwards IREE finds it too. pip's copy goes before the system's, since torch needs that one."""
    folders = [Path(it) for it in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if it]
    folders += [Path(root, folder) for root in sys.path if root for folder in library.packaged_in]
    for place in [*(str(folder / name) for folder in folders for name in library.names), *library.names]:
        with suppress(OSError):
            found = ctypes.CDLL(place)
            break
    else:
        return None
    if place != library.name:
        load_alias(library.name, place)
    return found


def keep_for_ever(owner: object) -> None:
    """Not even the interpreter's shutdown frees it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


@cache
def skip_teardown_at_exit() -> None:
    """The process ends right after Python's shutdown, before the vendors' destructors can run."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # the handler that is registered last runs first, and is given the status


class Context:
    """A card's primary context, which IREE uses too. It makes that current on one thread only."""

    def __init__(self, vendor: Vendor, card: int) -> None:
        self._prefix, self._driver, self._handle = vendor.prefix, load(vendor.driver), ctypes.c_void_p()
        device = ctypes.c_int()
        self._call("DeviceGet", ctypes.byref(device), card)
        self._call("DevicePrimaryCtxRetain", ctypes.byref(self._handle), device)

    @contextmanager
    def current(self) -> Iterator[None]:
        before = ctypes.c_void_p()
        self._call("CtxGetCurrent", ctypes.byref(before))
        self._call("CtxSetCurrent", self._handle)
        try:
            yield
        finally:
            if before:
                self._call("CtxSetCurrent", before)

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._driver, self._prefix + name)(*arguments):
            raise ShardcError(f"the card's driver answered {self._prefix}{name} with error {error}")
