"""A device's parameters as an IREE index: its shards of the checkpoint, or its archive."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.archive import ALIGNMENT, aligned
from sharding.bundle.manifest import Device
from sharding.bundle.weights import tensor_of
from sharding.runtime.device.cores import usable_cores
from sharding.theta import Dense, Tensor, Theta
from sharding.theta.storage import FileStorage, WeightFile


def archive_index(bundle: Bundle, device: Device) -> Any:
    index = iree.ParameterIndex()
    index.load(str(bundle.checked(bundle.archive_of(device))), format="irpa")
    return index


def checkpoint_index(theta: Theta, device: Device, *, on_cpu: bool) -> Any:
    """Every shard has an entry of its own, because IREE ignores a parameter's `offset` if it is aligned.

    A CPU computes on the very memory that is filled here. Any other device copies from it, so there a
    contiguous shard is left in its file.
    """
    index = iree.ParameterIndex()
    files: dict[WeightFile, Any] = {}
    to_read: list[Dense] = []
    for tensor in (tensor_of(theta, parameter) for parameter in device.parameters):
        storage = tensor.storage if isinstance(tensor, Tensor) and tensor.is_contiguous() else None
        if on_cpu or not isinstance(tensor, Tensor) or not isinstance(storage, FileStorage):
            to_read.append(tensor)
            continue
        if storage.file not in files:
            files[storage.file] = _map(storage)
        start = storage.start + tensor.offset * tensor.dtype.itemsize
        index.add_from_file_handle(tensor.name, files[storage.file], tensor.nbytes, offset=start)
    _read(to_read, index)
    return index


def _map(storage: FileStorage) -> Any:
    with storage.file.open(storage.key) as file:
        return iree.FileHandle.wrap_memory(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _read(tensors: Sequence[Dense], index: Any) -> None:
    # One allocation, so that it gets huge pages; aligned, so that IREE uses it without a copy.
    starts = list(accumulate((aligned(tensor.nbytes) for tensor in tensors), initial=0))
    memory = np.empty(starts[-1] + ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % ALIGNMENT :]
    places = [memory[start : start + tensor.nbytes] for start, tensor in zip(starts, tensors, strict=False)]
    arrays = [place.view(it.dtype).reshape(it.shape) for place, it in zip(places, tensors, strict=True)]
    with ThreadPoolExecutor(usable_cores()) as readers:
        list(readers.map(Dense.read_into, tensors, arrays))
    for tensor, place in zip(tensors, places, strict=True):
        index.add_buffer(tensor.name, place)
