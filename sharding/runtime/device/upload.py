"""Parameters that go from their files to the cards piece by piece, so that the host keeps no copy."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Device, Stage
from sharding.bundle.weights import fetch_for
from sharding.runtime.device.hal import CPU_DRIVERS, DeviceBinding, Hardware, explained
from sharding.runtime.device.parameters import tensors_of
from sharding.runtime.device.pinning import pinned
from sharding.theta import Dense, Theta
from sharding.theta.layout import runs

PIECE_BYTES = 32 << 20
READERS = 4  # for each card. While one waits for its copy, the others read.


def loading_failure(stage: Stage, device: Device, binding: DeviceBinding) -> str:
    return f"cannot load device {device.id} (target `{stage.target.name}`) on {binding.driver}"


class CardParameters:
    """One device's parameters on its card.

    IREE's own loader would hold the interpreter's lock, and every shard that is not one stretch of a file.
    So these take the place of its module `io_parameters`.
    """

    def __init__(self, binding: DeviceBinding, failing: str) -> None:
        self._failing, self._near_cpus = failing, binding.share.near_cpus
        self._buffers: dict[str, Any] = {}
        self._staging: list[Any] = []
        self._free: SimpleQueue[int] = SimpleQueue()
        with explained(failing):
            self._hardware = Hardware(binding)

    def start(self, tensors: Sequence[Dense], readers: Executor) -> list[Future[None]]:
        pieces = [(tensor.name, *piece) for tensor in tensors for piece in _pieces(tensor, 0)]
        largest = max((piece.nbytes for _, _, piece in pieces), default=0)
        with self._hardware.working(self._failing), pinned(self._near_cpus, ()):
            for tensor in tensors:
                self._buffers[tensor.name] = self._hardware.on_device(max(tensor.nbytes, 1))
            for number in range(min(READERS, len(pieces))):
                self._staging.append(self._hardware.on_host(largest))
                self._free.put(number)
        return [readers.submit(self._send, *piece) for piece in pieces]

    def _send(self, name: str, start: int, piece: Dense) -> None:
        number = self._free.get()
        try:
            with self._hardware.working(self._failing), pinned(self._near_cpus, ()):
                piece.read_into(np.ndarray(piece.shape, piece.dtype, self._staging[number].map()))
                self._hardware.copy(self._staging[number], self._buffers[name], start, piece.nbytes)
        finally:
            self._free.put(number)

    def module(self) -> Any:
        interface = iree.PyModuleInterface("io_parameters", lambda _: None)
        interface.export("load", "0rIrrrIiirrr_r", self._load)
        return interface.create()

    def _load(self, *arguments: Any) -> Any:
        """IREE's `io_parameters.load`, for whole parameters."""
        _, _, _, _, done, *_ = arguments
        table, names, spans = (bytes(it.deref(iree.VmBuffer)) for it in arguments[-3:])
        buffers = iree.VmVariantList(1)
        for (start, length), (offset, _, size) in zip(
            struct.iter_unpack("<II", table), struct.iter_unpack("<QQQ", spans), strict=True
        ):
            name = names[start : start + length].decode()
            if name not in self._buffers or offset or size > self._buffers[name].byte_length():
                raise ValueError(f"the module's parameter `{name}` is not as the manifest describes it")
            buffers.push_ref(self._buffers[name])
        done.deref(iree.HalFence).signal()
        return buffers.ref

    def release(self) -> None:
        """Lets go of all memory. What a module has loaded stays with it."""
        self._hardware.keep_if_lost([*self._buffers.values(), *self._staging])
        with self._hardware.current():
            self._buffers.clear()
            self._staging.clear()


def _pieces(tensor: Dense, start: int) -> Iterator[tuple[int, Dense]]:
    """Stretches of its row-major bytes, each with its place."""
    if tensor.nbytes > PIECE_BYTES:
        dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
        stride = tensor.nbytes // tensor.shape[dim]
        for run in runs(tensor.shape[dim], max(1, PIECE_BYTES // stride)):
            yield from _pieces(tensor.cut(dim, [run]), start + run[0] * stride)
    elif tensor.nbytes:
        yield start, tensor


@contextmanager
def uploaded(
    bundle: Bundle, theta: Theta | None, bindings: Mapping[int, DeviceBinding]
) -> Iterator[dict[int, CardParameters]]:
    """The parameters of those of these devices that are cards, by id. All are loaded at the same time."""
    cards = [
        (stage, device, bindings[device.id])
        for stage in bundle.manifest.groups
        for device in stage.devices
        if device.id in bindings and bindings[device.id].driver not in CPU_DRIVERS
    ]
    if theta is not None and cards:
        fetch_for(theta, [device for _, device, _ in cards])
    loaded: dict[int, CardParameters] = {}
    with ExitStack() as held:
        with ExitStack() as reading:
            sent = []
            for stage, device, binding in cards:
                loaded[device.id] = own = CardParameters(binding, loading_failure(stage, device, binding))
                held.callback(own.release)
                readers = ThreadPoolExecutor(READERS, f"upload {device.id}")
                reading.callback(readers.shutdown, cancel_futures=True)
                sent += own.start(tensors_of(bundle, device, theta), readers)
            for piece in as_completed(sent):
                piece.result()
        yield loaded
