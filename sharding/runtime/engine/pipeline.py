"""All the stages as one model, which takes several calls at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sharding.bundle import Bundle
from sharding.bundle.manifest import Manifest
from sharding.bundle.replicas import replicas_of
from sharding.ir.functions import DRAFT, ENCODE, FORWARD, HEAD, PREFILL, STEP, TRUNK
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import DeviceMap, bind_all
from sharding.runtime.device.hal import DeviceBinding
from sharding.runtime.device.loaded import Values
from sharding.runtime.device.threaded_stage import load_stage
from sharding.runtime.device.upload import uploaded
from sharding.runtime.device.worker import Worker
from sharding.runtime.engine.dropping import is_dropped
from sharding.theta import Theta

# It takes a function's name, and the model's inputs with the results of the stage before.
StageCall = Callable[[str, Values], Values]


class Stages(Protocol):
    """What the engine needs of a `Pipeline`."""

    @property
    def depth(self) -> int: ...

    def submit(self, function: str, inputs: Values) -> Future[Values]: ...


@dataclass(frozen=True)
class Lane:
    """Consecutive stages that one thread calls in turn."""

    stages: Sequence[StageCall]
    worker: Worker


Route = Sequence[tuple[str, Lane]]  # each lane with the function that it calls


def _through(function: str, lanes: Sequence[Lane]) -> Route:
    return [(function, lane) for lane in lanes]


def routes_of(manifest: Manifest, lanes_of: Callable[[str], Sequence[Lane]]) -> dict[str, Route]:
    """`lanes_of` gives the lanes by which a call reaches the stages that have a function."""
    routes: dict[str, Route] = {
        ENCODE: [it for name in manifest.model.encode_slices for it in _through(name, lanes_of(name))],
        DRAFT: _through(DRAFT, lanes_of(DRAFT)),
    }
    if manifest.shares_head:
        routes[TRUNK] = [*_through(TRUNK, lanes_of(STEP)), *_through(HEAD, lanes_of(HEAD))]
    return routes


@dataclass(frozen=True)
class Pipeline:
    """Steps reach every stage in the order given, so each finds the state as the last one left it."""

    lanes: Sequence[Lane]
    depth: int  # so many calls keep every stage's hardware busy
    routes: Mapping[str, Route]  # of the functions that do not simply go through all lanes

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        done: Future[Values] = Future()

        def enqueue(route: Route, handed: Values) -> None:
            """A call joins a lane's queue only when it can run there, so it holds up no other."""
            route[0][1].worker.submit(partial(run, route, handed))

        def run(route: Route, handed: Values) -> None:
            (name, lane), *later = route
            try:
                for stage in lane.stages:
                    handed = stage(name, {**inputs, **handed})
            except BaseException as error:
                done.set_exception(error)
                return
            if later:
                enqueue(later, handed)
            else:
                done.set_result(handed)

        enqueue(self.routes.get(function) or _through(function, self.lanes), {})
        return done


def _unless_dropped(stage: StageCall, function: str, values: Values) -> Values:
    return {} if is_dropped(values) else stage(function, values)


# It loads every replica of the model, with pools of these sizes.
Launch = Callable[[PoolSizes], AbstractContextManager[Sequence[Pipeline]]]


@contextmanager
def load_replicas(
    bundle: Bundle, theta: Theta | None, device_map: DeviceMap, pools: PoolSizes
) -> Iterator[Sequence[Pipeline]]:
    bindings = bind_all(bundle.manifest, device_map)
    with ExitStack() as stack:
        yield [
            stack.enter_context(load_pipeline(replica, theta, device_map, pools, bindings))
            for replica in replicas_of(bundle)
        ]


@contextmanager
def load_pipeline(
    bundle: Bundle,
    theta: Theta | None,
    device_map: DeviceMap,
    pools: PoolSizes,
    bindings: Mapping[int, DeviceBinding] | None = None,
) -> Iterator[Pipeline]:
    """Load every device of one replica in this process.

    Stages on the same hardware share a lane. It is busy whichever of them works, and cutting a batch up
    for them would only make each read its weights several times.
    """
    manifest = bundle.manifest
    bindings = bindings or bind_all(manifest, device_map)
    units = [
        {bindings[it.id].unit for own in stage.groups for it in own.devices} for stage in manifest.stages
    ]
    for device in manifest.devices:  # before the slow work of loading any
        if theta is None:
            bundle.archive_of(device)
        bundle.checked(device.module)
    with ExitStack() as stack:
        groups: list[list[int]] = []
        for index, stage in enumerate(manifest.stages):
            # An encoder's own stages get a lane of their own, so that steps go on while they work.
            starts_decoder = index and stage.results and not manifest.stages[index - 1].results
            if index == 0 or starts_decoder or units[index].isdisjoint(units[index - 1]):
                groups.append([])
            groups[-1].append(index)
        with uploaded(bundle, theta, bindings) as on_cards:
            loaded = [
                stack.enter_context(load_stage(bundle, at, theta, device_map, pools, on_cards, bindings))
                for at in range(len(units))
            ]
        # An earlier lane hands work to a later one, so it must end first.
        workers = [stack.enter_context(closing(Worker("lane"))) for _ in groups][::-1]

        def lanes_of(function: str) -> list[Lane]:
            calls = (
                [
                    partial(_unless_dropped, loaded[at].call)
                    for at in group
                    if manifest.stages[at].signature(function)
                ]
                for group in groups
            )
            return [Lane(own, worker) for own, worker in zip(calls, workers, strict=True) if own]

        lanes = lanes_of(PREFILL if manifest.model.kind == "decoder" else FORWARD)
        yield Pipeline(lanes, len(lanes), routes_of(manifest, lanes_of))
