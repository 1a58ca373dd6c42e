"""A stage in this process: its ranks, each on a thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeVar

from sharding.bundle import Bundle
from sharding.bundle.weights import fetch_for
from sharding.ir.paging import PoolSizes
from sharding.runtime.device import nccl
from sharding.runtime.device.assignment import DeviceMap, bind_device
from sharding.runtime.device.collectives import Abandoned, ThreadGroup
from sharding.runtime.device.loaded import LoadedDevice, Values
from sharding.runtime.device.worker import Worker
from sharding.theta import Theta
from sharding.theta.layout import Array

T = TypeVar("T")


class LoadedStage:
    """A stage's ranks, called as one."""

    def __init__(self, ranks: Sequence[LoadedDevice], group: ThreadGroup, workers: Sequence[Worker]) -> None:
        self._ranks, self._group, self._workers = ranks, group, workers
        self._cards: Sequence[str] = ()

    def call(self, function: str, values: Values) -> dict[str, Array]:
        """The stage's results by name. `values` has its arguments, which the modules trust to be in range."""
        with nccl.in_turn(self._cards):
            return self._on_all(lambda rank: rank.call(function, values, read=rank is self._ranks[0]))

    @contextmanager
    def connected(self, cards: Sequence[str]) -> Iterator[None]:
        """Meanwhile the collectives stay on these cards or cores, if they can."""
        self._cards = cards if self._on_all(partial(LoadedDevice.connect, on_threads=True)) else ()
        try:
            yield
        finally:
            if self._cards:
                self._ranks[0].abandon()  # after an interrupt, the others may still wait for it
                self._on_all(LoadedDevice.disconnect)

    def _on_all(self, job: Callable[[LoadedDevice], T]) -> T:
        """What it gives on rank 0."""
        others = [
            worker.submit(partial(self._on, rank, job)) for rank, worker in enumerate(self._workers, start=1)
        ]
        try:
            results = self._on(0, job)
        except Abandoned:
            wait(others)
            causes = (future.exception() for future in others)
            raise next((it for it in causes if it and not isinstance(it, Abandoned)), Abandoned()) from None
        for future in others:
            future.result()
        return results

    def _on(self, rank: int, job: Callable[[LoadedDevice], T]) -> T:
        try:
            return job(self._ranks[rank])
        except BaseException:
            self._group.abandon()
            self._ranks[rank].abandon()
            raise


@contextmanager
def load_stage(
    bundle: Bundle, index: int, theta: Theta | None, device_map: DeviceMap, pools: PoolSizes
) -> Iterator[LoadedStage]:
    """Load a stage from `theta`, or without one from its archives, with pools of these sizes."""
    stage = bundle.manifest.stages[index]
    bindings = [bind_device(bundle.manifest, device.id, device_map) for device in stage.devices]
    if theta is not None:
        fetch_for(theta, stage.devices)
    group = ThreadGroup(len(stage.devices))
    ranks: list[LoadedDevice] = []
    with ExitStack() as stack:
        stack.callback(ranks.clear)  # frees the weights, also while the caller's variable names the stage
        for rank, (device, binding) in enumerate(zip(stage.devices, bindings, strict=True)):
            ranks.append(
                LoadedDevice(bundle, stage, device, theta, binding, pools, partial(group.exchange, rank))
            )
        workers = [stack.enter_context(closing(Worker(f"device {it.id}"))) for it in stage.devices[1:]]
        stack.callback(group.abandon)
        loaded = LoadedStage(ranks, group, workers)
        stack.enter_context(loaded.connected([binding.unit for binding in bindings]))
        yield loaded
