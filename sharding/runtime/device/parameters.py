"""A CPU's parameters as an IREE index.

No file is mapped, so one that changes later cannot change or crash a run.
"""

import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.archive import ALIGNMENT, aligned, archived_tensors
from sharding.bundle.manifest import Device
from sharding.bundle.weights import tensor_of
from sharding.runtime.device.cores import usable_cores
from sharding.theta import Dense, Theta

_RELEASE_SECONDS = 5


class Parameters:
    """Every shard has an entry of its own, because IREE ignores a parameter's `offset` if it is aligned.

    A CPU computes on the very memory that is filled here.
    """

    def __init__(self, tensors: Sequence[Dense]) -> None:
        self._released = threading.Event()
        self._released.set()
        self._index = iree.ParameterIndex()
        self._read(tensors)

    def module(self, instance: Any) -> Any:
        return iree.create_io_parameters_module(instance, self._index.create_provider("model"))

    def _read(self, tensors: Sequence[Dense]) -> None:
        # One allocation, so that it gets huge pages; aligned, so that IREE uses it without a copy.
        starts = list(accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0))
        whole = np.empty(starts[-1] + ALIGNMENT, np.uint8)
        memory = whole[-whole.ctypes.data % ALIGNMENT :]
        places = [memory[start : start + it.nbytes] for start, it in zip(starts, tensors, strict=False)]
        arrays = [place.view(it.dtype).reshape(it.shape) for place, it in zip(places, tensors, strict=True)]
        with ThreadPoolExecutor(usable_cores()) as readers:
            list(readers.map(Dense.read_into, tensors, arrays))
        for tensor, place in zip(tensors, places, strict=True):
            self._index.add_buffer(tensor.name, place)
        self._released.clear()
        weakref.finalize(whole, self._released.set)

    def __del__(self) -> None:
        """An IREE worker may be the last to let go of the memory, for which it needs the interpreter's lock.

        Freeing another device waits for that worker with the lock held. So wait here first, without it.
        """
        self._index = None
        self._released.wait(_RELEASE_SECONDS)


def tensors_of(bundle: Bundle, device: Device, theta: Theta | None) -> list[Dense]:
    """A device's shards of the checkpoint, or without one its archive."""
    if theta is None:
        return list(archived_tensors(bundle, device).values())
    return [tensor_of(theta, parameter) for parameter in device.parameters]
