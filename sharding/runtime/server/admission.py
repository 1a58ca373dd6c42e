"""Admission control: what all open requests together may hold, and how much work runs for them at once."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from starlette.requests import ClientDisconnect

from sharding.runtime.server.failures import Refusal

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MEMORY_BYTES = 512 * 2**20
SMALL_BYTES = 2**16  # a request's first bytes are free, so large requests cannot lock small ones out
VALUE_BYTES, TOKEN_BYTES, LOGPROB_BYTES = 48, 64, 128  # about what each takes as Python objects
VECTOR_ELEMENT_BYTES = 16  # of an embedding, as a float and as JSON
THREADS = 2  # of a pool


class Pool:
    """Threads for one kind of work, so that it waits only behind its own kind."""

    def __init__(self, name: str, threads: int = THREADS) -> None:
        self._threads = ThreadPoolExecutor(threads, name)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """If the caller is cancelled, work that has not begun is dropped."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


class Admission:
    """The totals of all leases."""

    def __init__(self, max_answers: int, max_requests: int) -> None:
        self.max_answers, self.max_requests = max_answers, max_requests
        self.answers = self.requests = self.bytes = 0
        self.lock = threading.Lock()


class Lease:
    """One request's share of the server. Any thread may add to it."""

    def __init__(self, admission: Admission) -> None:
        self._all = admission
        self._answers, self._bytes, self._is_released = 0, 0, False

    def admit(self, answers: int) -> None:
        """From now on it counts as so many answers."""
        total, most = self._all, self._all.max_answers
        if answers > most:
            raise Refusal(f"this asks for {answers} answers, and the server takes {most} at a time")
        with total.lock:
            self._check_open()
            if total.answers - self._answers + answers > most:
                raise _full(f"it takes {most} requests at a time")
            if not self._answers and total.requests == total.max_requests:
                raise _full(f"its limit of open files allows {total.max_requests} requests at a time")
            total.requests += not self._answers
            total.answers += answers - self._answers
            self._answers = answers

    def reserve(self, size: int) -> None:
        """Count more memory. A request that is alone is never refused."""
        with self._all.lock:
            self._check_open()
            before = self._counted_bytes
            more = max(0, self._bytes + size - SMALL_BYTES) - before
            if more and self._all.bytes > max(before, MEMORY_BYTES - more):
                raise _full(f"other requests hold the {MEMORY_BYTES // 2**20} MiB that it keeps for them")
            self._bytes += size
            self._all.bytes += more

    def release(self) -> None:
        with self._all.lock:
            self._is_released = True
            self._all.requests -= bool(self._answers)
            self._all.answers -= self._answers
            self._all.bytes -= self._counted_bytes

    @property
    def _counted_bytes(self) -> int:
        return max(0, self._bytes - SMALL_BYTES)

    def _check_open(self) -> None:
        """This ends a thread's work for a request that is over."""
        if self._is_released:
            raise ClientDisconnect


def _full(reason: str) -> Refusal:
    return Refusal(f"the server is full: {reason}; try again soon", status=429, code="queue_full")
