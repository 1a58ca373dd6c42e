"""Keeping a thread on its rank's cores, and its memory on their NUMA nodes."""

import ctypes
import os
import platform
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The numbers of `get_mempolicy` and `set_mempolicy`, which the C library does not wrap.
_POLICY_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_DEFAULT, _INTERLEAVE = 0, 3
_MOST_NODES = 1024
_THREADS, _START_SECONDS = Path("/proc/self/task"), 2


@contextmanager
def pinned(cpus: Collection[int], nodes: Collection[int]) -> Iterator[None]:
    """Threads that start meanwhile stay so for good, and memory that is first written meanwhile too."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    # A policy that the user has set wins. Where a container forbids the calls, memory lies where it is first
    # written, which for a rank of one node is the same.
    has_policy = bool(nodes) and memory_policy() == _DEFAULT and _set_memory_policy(_INTERLEAVE, nodes)
    _allow(cpus)
    try:
        yield
    finally:
        _allow(before)
        if has_policy:
            _set_memory_policy(_DEFAULT, ())


@contextmanager
def workers_pinned(cpus: Collection[int]) -> Iterator[None]:
    """Those that IREE starts meanwhile. Each first widens its own affinity, and then sleeps."""
    known = set(_THREADS.iterdir()) if cpus else set()
    yield
    deadline = time.monotonic() + _START_SECONDS
    for thread in set(_THREADS.iterdir()) - known if cpus else ():
        with suppress(OSError):  # it was another's, and has ended
            while ") S " not in (status := (thread / "stat").read_text()) and time.monotonic() < deadline:
                time.sleep(0.0005)
            if "(iree-worker" in status:
                _allow(cpus, int(thread.name))


def _allow(cpus: Collection[int], thread: int = 0) -> None:
    with suppress(OSError):  # the container has been moved to other cores
        os.sched_setaffinity(thread, cpus)


def memory_policy() -> int | None:
    """The mode of this thread's."""
    mode = ctypes.c_int()
    return mode.value if _call(0, ctypes.byref(mode), None, *[ctypes.c_ulong(0)] * 3) else None


def _set_memory_policy(mode: int, nodes: Collection[int]) -> bool:
    mask = sum(1 << node for node in nodes).to_bytes(_MOST_NODES // 8, "little")
    return _call(1, ctypes.c_long(mode), mask, ctypes.c_ulong(_MOST_NODES))


def _call(which: int, *arguments: object) -> bool:
    numbers = _POLICY_CALLS.get(platform.machine())
    return numbers is not None and ctypes.CDLL(None).syscall(ctypes.c_long(numbers[which]), *arguments) == 0
