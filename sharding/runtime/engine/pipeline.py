"""All the stages as one model, which takes several calls at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from sharding.bundle import Bundle
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import DeviceMap, bind_device
from sharding.runtime.device.loaded import Values
from sharding.runtime.device.threaded_stage import load_stage
from sharding.runtime.device.worker import Worker
from sharding.theta import Theta

Step = Callable[
    [str, Values], Values
]  # a function's name, and the model's inputs with the last step's results


@dataclass(frozen=True)
class Lane:
    """Consecutive steps that one thread does in turn."""

    steps: Sequence[Step]
    worker: Worker

    def run(self, function: str, inputs: Values, before: Future[Values] | None) -> Values:
        handed = before.result() if before else {}
        for step in self.steps:
            handed = step(function, {**inputs, **handed})
        return handed


@dataclass(frozen=True)
class Pipeline:
    lanes: Sequence[Lane]
    depth: int  # so many calls keep every stage's hardware busy
    _order: threading.Lock = field(default_factory=threading.Lock)

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        """Every stage sees the calls in the order given, so each finds the cache as the last left it."""
        future = None
        with self._order:
            for lane in self.lanes:
                future = lane.worker.submit(partial(lane.run, function, inputs, future))
        assert future is not None
        return future


Launch = Callable[
    [PoolSizes], AbstractContextManager[Pipeline]
]  # loads the model with this much room for state


@contextmanager
def load_pipeline(
    bundle: Bundle, theta: Theta | None, device_map: DeviceMap, pools: PoolSizes
) -> Iterator[Pipeline]:
    """Load every device in this process.

    Stages on the same hardware share a lane. It is busy whichever of them works, and cutting a batch up
    for them would only make each read its weights several times.
    """
    manifest = bundle.manifest
    units = [
        {bind_device(manifest, it.id, device_map).unit for it in stage.devices} for stage in manifest.stages
    ]
    for device in manifest.devices:  # before the slow work of loading any
        if theta is None:
            bundle.archive_of(device)
        bundle.checked(device.module)
    with ExitStack() as stack:
        groups: list[list[Step]] = []
        for index in range(len(manifest.stages)):
            if index == 0 or units[index].isdisjoint(units[index - 1]):
                groups.append([])
            groups[-1].append(stack.enter_context(load_stage(bundle, index, theta, device_map, pools)).call)
        lanes = [Lane(steps, stack.enter_context(closing(Worker("lane")))) for steps in groups]
        idle = next(at for at, stage in enumerate(manifest.stages) if stage.signature("decode"))
        stops = accumulate(map(len, groups))  # an encoder's own stages take no part in a step
        yield Pipeline(lanes, sum(stop > idle for stop in stops))
