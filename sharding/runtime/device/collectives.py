"""The `comm` module that a tensor-parallel module imports, and its communicator for ranks on threads."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.runtime.device.experts import ExpertRouter
from sharding.runtime.device.hal import Hardware
from sharding.theta.layout import Array, DType

Merge = Callable[[Sequence[Array]], Array]
# Waits for every rank's array, and gives what `merge` makes of them in rank order.
Exchange = Callable[[Array, Merge], Array]

_FLOAT32 = np.dtype(np.float32)
_POLL_SECONDS = 300e-6
yield_core = ctypes.CDLL(None).sched_yield  # unlike `os.sched_yield`, it lets go of the interpreter's lock


class Abandoned(Exception):
    """Another rank failed, and reports why."""


def add_up(arrays: Sequence[Array]) -> Array:
    """Always in rank order, so that threads and processes give the same bits."""
    total = np.add(arrays[0], arrays[1])
    for array in arrays[2:]:
        total += array
    return np.asarray(total)


class Collectives:
    def __init__(self, hardware: Hardware, exchange: Exchange, router: ExpertRouter | None = None) -> None:
        self._hardware, self._exchange, self._router = hardware, exchange, router
        self.failure: BaseException | None = None  # IREE would keep only its text

    def module(self) -> Any:
        interface, exchange = iree.PyModuleInterface("comm", lambda _: None), self._exchange
        # A gather moves bits, whatever they mean.
        interface.export("all_gather", "0r_r", partial(self._serve, lambda it: exchange(it, np.stack), None))
        on_floats = {"all_reduce": lambda it: exchange(it, add_up)}
        if self._router:
            on_floats |= {"to_experts": self._router.send, "from_experts": self._router.receive}
        for name, answer in on_floats.items():
            interface.export(name, "0r_r", partial(self._serve, answer, _FLOAT32))
        return interface.create()

    def _serve(self, answer: Callable[[Array], Array], dtype: DType | None, _: object, ref: Any) -> Any:
        try:
            view = ref.deref(iree.HalBufferView)
            element = view.element_type
            if dtype is None:
                dtype = np.dtype(f"V{iree.HalElementType.dense_byte_count(element)}")
            return self._hardware.upload(answer(self._hardware.peek(view, dtype)), element).ref
        except BaseException as error:
            self.failure = error
            raise


def _pass(gate: threading.Lock) -> None:
    """Poll for a moment before sleeping: the others are seldom far behind, and waking takes longer."""
    deadline = time.perf_counter() + _POLL_SECONDS
    while time.perf_counter() < deadline:
        if gate.acquire(blocking=False):
            return
        yield_core()
    gate.acquire()


class ThreadGroup:
    """The last rank to arrive merges the arrays, while their owners wait and so leave them alone."""

    def __init__(self, ranks: int) -> None:
        self._lock = threading.Lock()
        self._arrays: dict[int, Array] = {}
        self._gates = [threading.Lock() for _ in range(ranks)]
        self._merged = np.empty(0)
        self._abandoned = False
        for gate in self._gates:
            gate.acquire()

    def exchange(self, rank: int, array: Array, merge: Merge) -> Array:
        with self._lock:
            if self._abandoned:
                raise Abandoned
            if len(self._arrays) + 1 == len(self._gates):
                self._merged = merge([self._arrays.get(other, array) for other in range(len(self._gates))])
                self._open_gates()
                return self._merged
            self._arrays[rank] = array
        _pass(self._gates[rank])
        if self._abandoned:
            raise Abandoned
        return self._merged

    def abandon(self) -> None:
        """Release those who wait, now or later, for a rank that will not come."""
        with self._lock:
            self._abandoned = True
            self._open_gates()

    def _open_gates(self) -> None:
        for rank in self._arrays:
            self._gates[rank].release()
        self._arrays.clear()
