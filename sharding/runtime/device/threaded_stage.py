"""A stage in this process: its ranks, each on a thread."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from sharding.bundle import Bundle
from sharding.bundle.manifest import Device, Stage
from sharding.bundle.weights import fetch_for
from sharding.ir.paging import PoolSizes
from sharding.runtime.device import nccl
from sharding.runtime.device.assignment import DeviceMap, bind_device
from sharding.runtime.device.collectives import Abandoned, Exchange, ThreadGroup
from sharding.runtime.device.experts import ROWS, Answer, Ask, ExpertRouter, served_by
from sharding.runtime.device.hal import DeviceBinding
from sharding.runtime.device.loaded import LoadedDevice, Values
from sharding.runtime.device.upload import CardParameters, uploaded
from sharding.runtime.device.vendors import VENDORS
from sharding.runtime.device.worker import Worker
from sharding.theta import Theta
from sharding.theta.layout import Array

T = TypeVar("T")

_GRACE_SECONDS = 1  # for the other ranks to return after one has failed


class LoadedStage:
    """A stage's ranks, called as one."""

    def __init__(self, ranks: Sequence[LoadedDevice], group: ThreadGroup, workers: Sequence[Worker]) -> None:
        """Rank 0 runs on the caller's thread, unless there is a worker for every rank."""
        self._ranks, self._group, self._workers = ranks, group, workers
        self._cards: Sequence[str] = ()

    def call(self, function: str, values: Values) -> dict[str, Array]:
        """The stage's results by name. `values` has its arguments, which the modules trust to be in range."""
        with nccl.in_turn(self._cards):
            for rank in self._ranks:
                rank.hardware.check_alive()
            return self._on_all(lambda rank: rank.call(function, values, read=rank is self._ranks[0]))

    @contextmanager
    def connected(self, cards: Sequence[str]) -> Iterator[None]:
        """Meanwhile the collectives stay on these cards or cores, if they can."""
        is_connected = self._on_all(partial(LoadedDevice.connect, on_threads=True))
        # A call beside a connected stage's could queue up behind a collective that never ends.
        self._cards = cards if is_connected or self._ranks[0].hardware.driver in VENDORS else ()
        try:
            yield
        finally:
            if is_connected and not any(rank.hardware.is_lost for rank in self._ranks):
                self._ranks[0].abandon()  # after an interrupt, the others may still wait for it
                self._on_all(LoadedDevice.disconnect)

    def _on_all(self, job: Callable[[LoadedDevice], T]) -> T:
        """What it gives on rank 0."""
        if len(self._workers) == len(self._ranks):
            return self._watching_all(job)
        others = [
            worker.submit(partial(self._on, rank, job)) for rank, worker in enumerate(self._workers, start=1)
        ]
        try:
            results = self._on(0, job)
        except Abandoned:
            wait(others)
            raise _cause(others) from None
        for future in others:
            future.result()
        return results

    def _watching_all(self, job: Callable[[LoadedDevice], T]) -> T:
        """Nothing can wake a card that waits in NCCL for a rank that failed, so it is left behind."""
        calls = [worker.submit(partial(self._on, rank, job)) for rank, worker in enumerate(self._workers)]
        if not any(call.exception() for call in wait(calls, return_when=FIRST_EXCEPTION).done):
            return calls[0].result()
        waiting = wait(calls, _GRACE_SECONDS).not_done
        cause = _cause([call for call in calls if call not in waiting])
        if waiting or any(rank.hardware.is_lost for rank in self._ranks):
            for rank, worker in zip(self._ranks, self._workers, strict=True):
                rank.hardware.give_up(str(cause))
                worker.is_abandoned = True
        raise cause

    def _on(self, rank: int, job: Callable[[LoadedDevice], T]) -> T:
        try:
            return job(self._ranks[rank])
        except BaseException:
            self._group.abandon()
            self._ranks[rank].abandon()
            raise


def _cause(calls: Sequence[Future[Any]]) -> BaseException:
    errors = (call.exception() for call in calls)
    return next((it for it in errors if it and not isinstance(it, Abandoned)), Abandoned())


def _ask(worker: Worker, experts: Sequence[LoadedDevice], rank: int, function: str, rows: Array) -> Answer:
    return worker.submit(lambda: experts[rank].call(function, {ROWS: rows})[ROWS]).result


@contextmanager
def load_stage(
    bundle: Bundle,
    index: int,
    theta: Theta | None,
    device_map: DeviceMap,
    pools: PoolSizes,
    on_cards: Mapping[int, CardParameters] | None = None,
    bound: Mapping[int, DeviceBinding] | None = None,
) -> Iterator[LoadedStage]:
    """Load a stage from `theta`, or without one from its archives, with pools of these sizes.

    `on_cards` has the parameters of its cards, if those were uploaded together with other stages'. `bound`
    says where its devices run, if that depends on other replicas.
    """
    stage = bundle.manifest.stages[index]
    devices = [device for own in stage.groups for device in own.devices]
    by_id = {
        it.id: bound[it.id] if bound else bind_device(bundle.manifest, it.id, device_map) for it in devices
    }
    bindings = [by_id[device.id] for device in stage.devices]
    if theta is not None:
        fetch_for(theta, devices)
    group = ThreadGroup(len(stage.devices))
    ranks: list[LoadedDevice] = []
    experts: list[LoadedDevice] = []
    with ExitStack() as stack:
        stack.callback(ranks.clear)  # frees the weights, also while the caller's variable names the stage
        stack.callback(experts.clear)
        with nullcontext(on_cards) if on_cards else uploaded(bundle, theta, by_id) as parameters:

            def load(
                own: Stage, device: Device, exchange: Exchange, router: ExpertRouter | None
            ) -> LoadedDevice:
                on_card = parameters.get(device.id)
                return LoadedDevice(
                    bundle, own, device, theta, by_id[device.id], pools, exchange, on_card, router
                )

            asks: list[Ask] = []
            for rank, device in enumerate(stage.experts.devices if stage.experts else ()):
                experts.append(load(stage.groups[-1], device, partial(ThreadGroup(1).exchange, 0), None))
                worker = stack.enter_context(closing(Worker(f"device {device.id}")))
                asks.append(partial(_ask, worker, experts, rank))
            for rank, device in enumerate(stage.devices):
                served = {it: asks[it] for it in served_by(stage, rank)}
                router = ExpertRouter(stage.experts, served) if stage.experts else None
                ranks.append(load(stage, device, partial(group.exchange, rank), router))
        may_hang = len(ranks) > 1 and any(binding.driver in VENDORS for binding in bindings)
        threaded = stage.devices if may_hang else stage.devices[1:]
        workers = [stack.enter_context(closing(Worker(f"device {it.id}"))) for it in threaded]
        stack.callback(group.abandon)
        loaded = LoadedStage(ranks, group, workers)
        stack.enter_context(loaded.connected([binding.unit for binding in bindings]))
        yield loaded
