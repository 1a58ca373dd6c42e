"""Sets up the memory through which the CPU ranks of one host reduce, as threads or as processes."""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from sharding.ir.communicator import LINE, Communicator
from sharding.runtime.device.collectives import Exchange
from sharding.theta.layout import Array

SLOT_BYTES = 256 << 10  # a longer tensor takes several rounds, each of which stays in the cache
# About 50 microseconds of looking and 5 milliseconds of yielding. Ranks that share a core do not spin.
SPINS, YIELDS = 40_000, 10_000


class Connection:
    """What a rank's module is told of the other ranks. The first of `words` is the abort flag."""

    def __init__(self, words: Array, communicator: Communicator) -> None:
        self._words, self._communicator = words, np.array(communicator, np.int64)

    @property
    def address(self) -> tuple[int, int]:
        """Of the communicator, in parts that a kernel's 32-bit arguments can hold."""
        return divmod(self._communicator.ctypes.data, 2**24)

    @property
    def is_aborted(self) -> bool:
        return bool(self._words[0])

    def abort(self) -> None:
        """No rank waits for another any more, and what their modules give means nothing."""
        self._words[0] = 1


class SharedMemory(Connection):
    def __init__(self, memory: mmap.mmap, rank: int, ranks: int, has_own_core: bool) -> None:
        words = np.frombuffer(memory, np.int64)
        start, waiting = words.ctypes.data, (SPINS, YIELDS) if has_own_core else (0, YIELDS // 100)
        super().__init__(
            words, Communicator(start, start + _flag_bytes(ranks), SLOT_BYTES, rank, ranks, *waiting)
        )


def _flag_bytes(ranks: int) -> int:
    return LINE * (1 + ranks)


def share_memory(exchange: Exchange, rank: int, ranks: int, has_own_core: bool) -> SharedMemory | None:
    """All ranks call it at once. None, for all, unless all of them can map the same memory.

    It has no name in any file system, so nothing is left behind however the processes end.
    """
    size, name, descriptor = (
        _flag_bytes(ranks) + 2 * ranks * SLOT_BYTES,
        f"shardc-{secrets.token_hex(16)}",
        -1,
    )
    create: Callable[[str], int] | None = getattr(os, "memfd_create", None)
    with suppress(OSError):
        if rank == 0 and create:
            descriptor = create(name)
            os.ftruncate(descriptor, size)
    try:
        offer = np.array(f"{os.getpid()} {descriptor} {name}".encode(), "S80")
        memory = _mapped(exchange(offer, np.stack)[0].decode(), size)
        is_everywhere = exchange(np.array(memory is not None), np.stack).all()
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    return SharedMemory(memory, rank, ranks, has_own_core) if memory and is_everywhere else None


def _mapped(offer: str, size: int) -> mmap.mmap | None:
    process, descriptor, name = offer.split()
    path = f"/proc/{int(process)}/fd/{int(descriptor)}"
    with suppress(OSError, ValueError):
        if os.readlink(path).startswith(f"/memfd:{name} "):  # on another host, it is some other file
            with open(path, "r+b") as file:
                return mmap.mmap(file.fileno(), size)
    return None
