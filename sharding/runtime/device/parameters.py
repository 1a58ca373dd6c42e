"""A device's parameters as an IREE index: its shards of the checkpoint, or its archive.

No file is mapped, so one that changes later cannot change or crash a run.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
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
from sharding.theta import Dense, Tensor, Theta
from sharding.theta.storage import FileStorage, WeightFile

_RELEASE_SECONDS = 5


class Parameters:
    """Every shard has an entry of its own, because IREE ignores a parameter's `offset` if it is aligned.

    A CPU computes on the very memory that is filled here. Any other device takes a copy, so there a
    contiguous shard is left in its file.
    """

    def __init__(self, tensors: Iterable[Dense], *, on_cpu: bool) -> None:
        self._released, self._files = threading.Event(), dict[WeightFile, Any]()
        self._released.set()
        self._index, to_read = iree.ParameterIndex(), []
        for tensor in tensors:
            storage = tensor.storage if isinstance(tensor, Tensor) and tensor.is_contiguous() else None
            if on_cpu or not isinstance(tensor, Tensor) or not isinstance(storage, FileStorage):
                to_read.append(tensor)
                continue
            if storage.file not in self._files:
                self._files[storage.file] = _streamed(storage)
            start = storage.start + tensor.offset * tensor.dtype.itemsize
            self._index.add_from_file_handle(
                tensor.name, self._files[storage.file], tensor.nbytes, offset=start
            )
        self._read(to_read)

    def create_provider(self, scope: str) -> Any:
        return self._index.create_provider(scope)

    def check_unchanged(self) -> None:
        """For after the module has loaded them."""
        for file in self._files:
            with file.open("the parameters"):
                pass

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


def _streamed(storage: FileStorage) -> Any:
    """GPU drivers need an asynchronous handle, which IREE gives only with an index of the file."""
    with storage.file.open(storage.key) as file:
        index, name = iree.ParameterIndex(), str(file.name)
        index.load(name, format="irpa" if name.endswith(".irpa") else "safetensors", mode="file_async")
        return index[0].file_storage[0]


def archive_index(bundle: Bundle, device: Device, *, on_cpu: bool) -> Parameters:
    return Parameters(archived_tensors(bundle, device).values(), on_cpu=on_cpu)


def checkpoint_index(theta: Theta, device: Device, *, on_cpu: bool) -> Parameters:
    return Parameters((tensor_of(theta, parameter) for parameter in device.parameters), on_cpu=on_cpu)
