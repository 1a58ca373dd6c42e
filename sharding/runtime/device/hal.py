"""An IREE device, and moving arrays to and from it."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import iree.runtime as iree
import numpy as np
from iree.runtime._binding import create_hal_driver, disable_leak_checker
from iree.runtime.dtypes import map_dtype_to_hal_element_type
from iree.runtime.flags import parse_flags

from sharding.errors import ShardcError
from sharding.theta.layout import Array, DType

CPU_DRIVERS = ("local-task", "local-sync")

_REASON_LENGTH = 300
_ON_DEVICE = int(iree.MemoryType.DEVICE_LOCAL)
_ON_HOST = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
_FOR_DISPATCH = int(iree.BufferUsage.DEFAULT)
_FOR_HOST_TOO = iree.BufferUsage.DEFAULT | iree.BufferUsage.MAPPING_SCOPED
_FOR_READBACK = iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED

_flags_lock = threading.Lock()

# Drivers live as long as the process, which the bindings would report at exit as pages of leaks.
disable_leak_checker()


@dataclass(frozen=True)
class Seat:
    """The real device that one of a bundle's devices runs on."""

    driver: str
    unit: str  # what it computes on; stages on the same unit gain nothing from working at once
    path: str = ""  # an index among the driver's devices, or whatever else follows `://` in IREE's URI
    threads: int = 1  # of `local-task`
    pool: int = 0  # seats with the same number share those threads


@contextmanager
def explained(what: str, hint: str | None = None) -> Iterator[None]:
    """Turn an IREE status, with its source locations and backtrace, into one line."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        status = str(error).partition("\n")[0]
        reason = re.split(r"\S*:\d+: [A-Z_]+; ", status, maxsplit=1)[-1].partition("; while ")[0]
        raise ShardcError(f"{what}: {reason.strip('; ')[:_REASON_LENGTH]}", hint=hint) from None


@cache
def _driver(name: str, threads: int, pool: int) -> Any:
    with _flags_lock:  # IREE reads this global as it makes a driver
        parse_flags(f"--task_topology_group_count={threads}")
        return create_hal_driver(name)


def _open(seat: Seat) -> Any:
    driver = _driver(seat.driver, seat.threads, seat.pool)
    if seat.path.isdecimal():
        return driver.create_device(driver.query_available_devices()[int(seat.path)])
    return driver.create_device_by_uri(f"{seat.driver}://{seat.path}")


# A GPU's buffers do not keep their device alive, and freeing one after it crashes.
_open_for_good = cache(_open)


def count_devices(driver: str) -> int:
    return len(_driver(driver, 1, 0).query_available_devices())


@cache
def _element_type(dtype: DType) -> int:
    return int(map_dtype_to_hal_element_type(dtype))


class Hardware:
    """Only a CPU's buffers are mapped; any other device's are reached by copies on its queue."""

    def __init__(self, seat: Seat) -> None:
        self.device = _open(seat) if seat.driver in CPU_DRIVERS else _open_for_good(seat)
        self.is_cpu = seat.driver in CPU_DRIVERS
        self._allocator = self.device.allocator

    def upload(self, array: Array, element_type: int | None = None) -> Any:
        """A new buffer view with the array's content."""
        if self.is_cpu:
            buffer = self._allocator.allocate_buffer(_ON_DEVICE, _FOR_HOST_TOO, array.nbytes)
            np.ndarray(array.shape, array.dtype, buffer.map())[...] = array
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            buffer = self._allocator.allocate_buffer_copy(_ON_DEVICE, _FOR_DISPATCH, self.device, data)
        return iree.HalBufferView(buffer, array.shape, element_type or _element_type(array.dtype))

    def peek(self, view: Any, dtype: DType) -> Array:
        """A buffer view's content. On a CPU it is the buffer itself, which the module may write again."""
        if self.is_cpu:
            return np.ndarray(view.shape, dtype, view.map())
        staging = self._allocator.allocate_buffer(_ON_HOST, _FOR_READBACK, view.get_buffer().byte_length())
        done = self.device.create_semaphore(0)
        self.device.queue_copy(view.get_buffer(), staging, [], [(done, 1)])
        done.wait(1)
        return np.ndarray(view.shape, dtype, staging.map())

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._allocator.allocate_buffer(_ON_DEVICE, _FOR_DISPATCH, size)
        commands = iree.HalCommandBuffer(self.device)
        commands.fill(buffer, bytes(math.gcd(size, 4)), end=True)
        done = self.device.create_semaphore(0)
        self.device.queue_execute(commands, [], [(done, 1)])
        done.wait(1)
        return iree.HalBufferView(buffer, shape, _element_type(dtype))
