"""An IREE device, and moving arrays to and from it."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime._binding import create_hal_driver, disable_leak_checker
from iree.runtime.dtypes import map_dtype_to_hal_element_type
from iree.runtime.flags import parse_flags

from sharding.errors import ShardcError
from sharding.runtime.device.cores import Share
from sharding.runtime.device.pinning import pinned, workers_pinned
from sharding.runtime.device.vendors import VENDORS, Context, keep_for_ever, load, skip_teardown_at_exit
from sharding.theta.layout import Array, DType

CPU_DRIVERS = ("local-task", "local-sync")

_STATUSES = (RuntimeError, ValueError, IndexError)  # what the bindings make of IREE's errors
_DRIVER_FAULT = re.compile("CUDA|HIP|hipError|[NR]CCL|could not finish")
_OTHER_CARD = re.compile("NO_BINARY_FOR_GPU|NoBinaryForGpu|_PTX|of shared memory")
_REASON_LENGTH = 300
_NEED_LESS = "ask for fewer or shorter rows, or export for more devices"
_LEAST_BUFFER = 4096
_MPI_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")
_ON_DEVICE = int(iree.MemoryType.DEVICE_LOCAL)
# Without HOST_CACHED it would be write-combined, which a CPU reads very slowly.
_ON_HOST = int(iree.MemoryType.HOST_CACHED) | (iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE)
_FOR_DISPATCH = int(iree.BufferUsage.DEFAULT)
_FOR_HOST_TOO = iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING_SCOPED
_FOR_STAGING = iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING_SCOPED

_UNPLACED = Share()

_globals_lock = threading.Lock()  # of the flags and variables that IREE reads as it makes drivers and devices
_lost_cards: dict[str, str] = {}  # with the reason for each

# Drivers live as long as the process, which the bindings would report at exit as pages of leaks.
disable_leak_checker()


class NoDriverError(ShardcError):
    """The vendor's library is not on this machine."""


@dataclass(frozen=True)
class DeviceBinding:
    """The real device that one of a bundle's devices runs on."""

    driver: str
    unit: str  # what it computes on; stages on the same unit gain nothing from working at once
    path: str = ""  # a GPU's index among the driver's devices
    share: Share = _UNPLACED  # of the CPU; bindings with equal ones have the same threads


@contextmanager
def explained(what: str, hint: str | None = None) -> Iterator[None]:
    """Turn an IREE status, with its source locations and backtrace, into one line."""
    try:
        yield
    except _STATUSES as error:
        status = str(error).partition("\n")[0]
        reason = _reason(status)
        if _is_out_of_memory(status):
            reason, hint = "it is out of memory", _NEED_LESS
        elif _OTHER_CARD.search(status):
            hint = "set `target` to the card that runs it; if it is that already, update the card's driver"
        elif sizes := re.search(r"allocation size (\d+) above .* max allocation size (\d+)", status):
            wanted, most = (f"{int(size) / 2**30:.1f} GiB" for size in sizes.groups())
            reason, hint = f"it needs {wanted} in one piece, but its driver gives at most {most}", _NEED_LESS
        raise ShardcError(f"{what}: {reason}", hint=hint) from None


def _reason(status: str) -> str:
    told = re.split(r"\S*:\d+: [A-Z_]+; ", status.partition("\n")[0], maxsplit=1)[-1]
    return told.partition("; while ")[0].strip("; ")[:_REASON_LENGTH]


def _is_fault(status: str) -> bool:
    return bool(_DRIVER_FAULT.search(status)) and not (
        _is_out_of_memory(status) or _OTHER_CARD.search(status)
    )


def _is_out_of_memory(status: str) -> bool:
    return bool(re.search("out.?of.?(device.)?memory", status.partition("\n")[0], re.IGNORECASE))


@cache
def _driver(name: str, share: Share) -> Any:
    if vendor := VENDORS.get(name):
        if not load(vendor.driver):
            raise NoDriverError(f"{vendor.driver.names[1]} was not found", hint=vendor.driver_hint)
        load(vendor.collectives)  # IREE looks for it only now
    with _globals_lock, workers_pinned(share.cpus):
        parse_flags(f"--task_topology_group_count={max(1, share.threads)}")
        return create_hal_driver(name)


def list_devices(driver: str) -> list[dict[str, Any]]:
    """Each has a `name`, and a `path` that is the same in every process, whichever cards that one sees."""
    return list(_driver(driver, _UNPLACED).query_available_devices())


def count_devices(driver: str) -> int:
    return len(list_devices(driver))


@contextmanager
def _without_mpi() -> Iterator[None]:
    """Where a job's launcher has set these, IREE would load MPI for every device that it makes."""
    with _globals_lock:
        hidden = {name: os.environ.pop(name) for name in _MPI_VARIABLES if name in os.environ}
        try:
            yield
        finally:
            os.environ.update(hidden)


def _open_cpu(binding: DeviceBinding) -> Any:
    driver = _driver(binding.driver, binding.share)
    with _without_mpi():
        return driver.create_default_device()


# A GPU's buffers do not keep their device alive, and freeing one after it crashes.
@cache
def _open_for_good(driver: str, index: int) -> tuple[Any, Callable[[], AbstractContextManager[None]]]:
    found = list_devices(driver)[index]
    current = Context(VENDORS[driver], index).current if driver in VENDORS else nullcontext
    with current(), _without_mpi():
        return _driver(driver, _UNPLACED).create_device(found), current


@cache
def element_type(dtype: DType) -> int:
    return int(map_dtype_to_hal_element_type(np.dtype("i1") if "float8" in dtype.name else dtype))


class Growing:
    """A buffer that is kept, as allocating and freeing make a card wait."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self._size, self._buffer = allocate, 0, None

    def of(self, size: int) -> Any:
        if self._buffer is None or size > self._size:
            self._size = max(_LEAST_BUFFER, size + size // 4)
            self._buffer = self._allocate(self._size)
        return self._buffer


class Hardware:
    """Only a CPU's buffers are mapped; any other device's are reached by copies on its queue.

    Buffers are made, used and freed only within `current()`, which ties the thread to the card or the cores.
    """

    def __init__(self, binding: DeviceBinding) -> None:
        self.driver, self.is_cpu = binding.driver, binding.driver in CPU_DRIVERS
        self.current: Callable[[], AbstractContextManager[None]] = nullcontext
        if self.is_cpu:
            self.current = partial(pinned, binding.share.cpus, binding.share.nodes)
            with self.current():
                self.device, self.card = _open_cpu(binding), ""
        else:
            self.device, self.current = _open_for_good(binding.driver, int(binding.path or 0))
            self.card = list_devices(binding.driver)[int(binding.path or 0)]["path"]
        self._allocator = self.device.allocator
        self.on_device = partial(self._allocator.allocate_buffer, _ON_DEVICE, _FOR_DISPATCH)
        self.on_host = partial(self._allocator.allocate_buffer, _ON_HOST, _FOR_STAGING)
        self._staging = Growing(self.on_host)

    @contextmanager
    def working(self, failing: str) -> Iterator[None]:
        """`current()`, with failures explained. A card whose driver reports a fault is given up."""
        self.check_alive()
        with explained(failing), self.current():
            try:
                yield
            except _STATUSES as error:
                if _is_fault(str(error)):
                    self.give_up(f"{failing}: {_reason(str(error))}")
                raise

    @property
    def is_lost(self) -> bool:
        return self.card in _lost_cards

    def check_alive(self) -> None:
        if self.is_lost:
            raise ShardcError(_lost_cards[self.card], hint="only a new process can use the card again")

    def give_up(self, reason: str) -> None:
        """Nothing on this card is called or freed any more, as IREE and the driver would wait for ever."""
        if self.driver in VENDORS and not self.is_lost:
            _lost_cards[self.card] = reason
            keep_for_ever((self.device, _driver(self.driver, _UNPLACED)))
            skip_teardown_at_exit()

    def keep_if_lost(self, owner: object) -> None:
        if self.is_lost:
            keep_for_ever(owner)

    def upload(self, array: Array, element: int | None = None) -> Any:
        """A new buffer view with the array's content."""
        if not array.size:
            buffer = self.on_device(_LEAST_BUFFER)
        elif self.is_cpu:
            buffer = self._allocator.allocate_buffer(_ON_DEVICE, _FOR_HOST_TOO, array.nbytes)
            np.ndarray(array.shape, array.dtype, buffer.map())[...] = array
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            buffer = self._allocator.allocate_buffer_copy(_ON_DEVICE, _FOR_DISPATCH, self.device, data)
        return iree.HalBufferView(buffer, array.shape, element or element_type(array.dtype))

    def peek(self, view: Any, dtype: DType) -> Array:
        """A buffer view's content, in memory that a CPU's module may write again."""
        if not view.byte_length:
            return np.empty(view.shape, dtype)
        if self.is_cpu:
            return np.ndarray(view.shape, dtype, view.map())
        staging = self._staging.of(view.get_buffer().byte_length())
        done = self.device.create_semaphore(0)
        self.device.queue_copy(view.get_buffer(), staging, [], [(done, 1)])
        done.wait(1)
        # Any thread may be the last to hold the array, as gloo's is, but not any may free a card's buffer.
        return np.ndarray(view.shape, dtype, staging.map()).copy()

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        view = iree.HalBufferView(
            self.on_device(math.prod(shape) * dtype.itemsize), shape, element_type(dtype)
        )
        buffer, commands = view.get_buffer(), iree.HalCommandBuffer(self.device)
        commands.fill(buffer, bytes(math.gcd(buffer.byte_length(), 4)), end=True)
        self._execute(commands)
        return view

    def copy_within(self, views: Sequence[Any], source: int | None, target: int) -> None:
        """In each view, copy one index of the first dimension to another. No source stands for zeros."""
        if not views:
            return
        commands = iree.HalCommandBuffer(self.device)
        for view in views:
            buffer, size = view.get_buffer(), view.byte_length // view.shape[0]
            if source is None:
                commands.fill(buffer, bytes(math.gcd(size, 4)), target * size, size)
            else:
                commands.copy(buffer, buffer, source * size, target * size, size)
        commands.end()
        self._execute(commands)

    def copy(self, source: Any, target: Any, start: int, size: int) -> None:
        """The first bytes of one buffer to a place in another."""
        commands = iree.HalCommandBuffer(self.device)
        commands.copy(source, target, 0, start, size, end=True)
        self._execute(commands)

    def _execute(self, commands: Any) -> None:
        done = self.device.create_semaphore(0)
        self.device.queue_execute(commands, [], [(done, 1)])
        done.wait(1)
