"""Storage that no file holds: its elements are computed from other tensors, a block at a time."""

import logging
import math
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from typing import TypeVar

import numpy as np

from sharding.theta.layout import Array, DType, Shape, box_of, runs, span
from sharding.theta.placement import Range

T = TypeVar("T")
Box = tuple[Range, ...]

BLOCK = 1 << 18  # elements: enough that threads seldom wait for the GIL
_MAX_THREADS = 32  # at work at once, which bounds the memory

_helpers = threading.Semaphore(_MAX_THREADS - 1)
_working = threading.Semaphore(_MAX_THREADS)
_thread = threading.local()


class Observer:
    """Hears of a checkpoint's derivations, from whichever thread does them."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = logging.getLogger("sharding.theta").warning
        self.advance: Callable[[int], None] = lambda nbytes: None
        self._warned: dict[str, str] = {}

    def warn_once(self, topic: str, message: str) -> None:
        if self._warned.setdefault(topic, message) is message:
            self.warn(message)


class DerivedStorage(ABC):
    """A row-major tensor whose every element is the same, whichever box it is read in."""

    key: str
    shape: Shape
    dtype: DType
    observer: Observer

    @property
    def origin(self) -> str:
        """The key of the weight that it stands for, or is a part of."""
        return self.key

    @property
    @abstractmethod
    def stored_keys(self) -> frozenset[str]:
        """Those of the checkpoint that it is made of."""

    @abstractmethod
    def fill(self, box: Box, destination: Array) -> None: ...

    def copy(self, offset: int, strides: Shape, destination: Array) -> None:
        if (box := box_of(self.shape, offset, destination.shape, strides)) is not None:
            self.fill(box, destination)
        else:  # any other view is picked out of the run of the first dimension that it lies in
            step = math.prod(self.shape[1:])
            first, last = offset // step, (offset + span(destination.shape, strides) - 1) // step
            run = np.empty((last + 1 - first, *self.shape[1:]), self.dtype)
            self.fill(((first, last + 1), *((0, size) for size in self.shape[1:])), run)
            steps = [stride * run.itemsize for stride in strides]
            start = run.reshape(-1)[offset - first * step :].view(f"u{run.itemsize}")
            destination.view(start.dtype)[...] = np.ndarray(destination.shape, start.dtype, start, 0, steps)
        if not getattr(_thread, "is_deriving", False):
            self.observer.advance(destination.nbytes)


def blocks(box: Box) -> Iterator[Box]:
    """Smaller boxes that cover it, with rows left whole."""
    sizes = [stop - start for start, stop in box]
    dim = next((dim for dim, size in enumerate(sizes[:-1]) if size > 1), None)
    if dim is None or math.prod(sizes) <= BLOCK:
        yield box
        return
    first = box[dim][0]
    for start, stop in runs(sizes[dim], max(1, BLOCK * sizes[dim] // math.prod(sizes))):
        yield from blocks((*box[:dim], (first + start, first + stop), *box[dim + 1 :]))


def place_of(block: Box, box: Box, array: Array) -> Array:
    """A block's part of the array that holds the box."""
    pairs = zip(block, box, strict=True)
    return array[tuple(slice(start - first, stop - first) for (start, stop), (first, _) in pairs) or ...]


def in_parallel(work: Callable[[T], None], items: Iterable[T]) -> None:
    """On the caller's thread and on new ones, which inherit its cores and so its NUMA node."""
    pending, is_nested = deque(items), getattr(_thread, "is_deriving", False)

    def drain() -> None:
        _thread.is_deriving = True
        try:
            while (item := _taken(pending)) is not None:
                with nullcontext() if is_nested else _working:
                    work(item)
        finally:
            pending.clear()  # after a failure or an interrupt, the others stop too
            _thread.is_deriving = is_nested

    # Once glibc has freed an array this large, it stops handing each block's scratch back to the system.
    np.empty(16 * BLOCK, np.uint8)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ExitStack() as stack:
        pool, helping = stack.enter_context(ThreadPoolExecutor(cores)), []
        for _ in range(0 if is_nested else min(cores, len(pending)) - 1):
            if _helpers.acquire(blocking=False):
                stack.callback(_helpers.release)
                helping.append(pool.submit(drain))
        drain()
        for future in helping:
            future.result()


def _taken(pending: deque[T]) -> T | None:
    try:
        return pending.popleft()
    except IndexError:
        return None
