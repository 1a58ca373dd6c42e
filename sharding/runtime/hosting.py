"""Giving a job a bundle's weights and devices: in this process, or in a launcher's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from sharding.bundle import Bundle
from sharding.bundle.progress import observe
from sharding.bundle.side_files import SideFiles
from sharding.frontends.fit import weights_unless_packed
from sharding.ir.functions import STEP
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import parse_device_map
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.distributed.world import current_world
from sharding.runtime.drafting import Drafting
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.padded import PaddedStages
from sharding.runtime.engine.pipeline import Launch, Pipeline, Stages, load_replicas
from sharding.runtime.engine.replicas import LeastBusy, Replicas
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor
from sharding.theta import Theta

T = TypeVar("T")
Progress = Callable[[], AbstractContextManager[Callable[[str], None]]]  # yields what names the current step


@dataclass(frozen=True)
class Setup:
    bundle: Bundle
    weights: str | None = None  # in place of the bundle's own
    devices: Sequence[str] = ()  # as `--device` takes them
    progress: Progress = lambda: nullcontext(lambda step: None)
    warn: Callable[[str], None] = lambda message: None
    speculate: str | None = None  # as `--speculate` takes it
    draft_tokens: int | None = None


class Host:
    """A model that is checked, and not yet loaded."""

    def __init__(self, setup: Setup, theta: Theta | None, launch: Launch) -> None:
        self.manifest, self.warn = setup.bundle.manifest, setup.warn
        self.files = SideFiles(setup.bundle, theta)
        self._progress, self._launch, self._theta = setup.progress, launch, theta
        self._drafting = Drafting.asked(setup.bundle, self.files, setup.speculate, setup.draft_tokens)
        for message in theta.checkpoint.warnings if theta is not None else ():
            self.warn(message)

    @classmethod
    def here(cls, setup: Setup) -> "Host":
        """With every device in this process."""
        device_map = parse_device_map(setup.devices, setup.bundle.manifest)
        theta = weights_unless_packed(setup.bundle, setup.weights)
        return cls(setup, theta, partial(load_replicas, setup.bundle, theta, device_map))

    def processor(self, cache_tokens: int | None = None) -> InputProcessor:
        processor = InputProcessor(self.files, Capacity.of(self.manifest, cache_tokens))
        for message in processor.defaults.warnings:
            self.warn(message)
        return processor

    @contextmanager
    def _pipelines(self, pools: PoolSizes) -> Iterator[Sequence[Pipeline]]:
        with ExitStack() as loaded:
            with self._progress() as report:
                report("loading the model")
                if self._theta is not None:  # a process of several derives only its own share
                    observe(self._theta, () if current_world() else self.manifest.devices, report, self.warn)
                pipelines = loaded.enter_context(self._launch(pools))
            yield pipelines

    @contextmanager
    def launch(self, pools: PoolSizes, *, keeps_state: bool = False) -> Iterator[Stages]:
        """Without an engine. Calls that build on one another's state all go to the first replica."""
        with self._pipelines(pools) as pipelines:
            yield LeastBusy(pipelines) if pipelines[1:] and not keeps_state else pipelines[0]

    @contextmanager
    def engine(self, capacity: Capacity, prompts_first: bool = False) -> Iterator[Engine | Replicas]:
        model = self.manifest.model
        if self._drafting and capacity.has_slots:  # each row keeps a way back, in the room that was planned
            planned = self.manifest.limits.get("snapshots", 0)
            capacity = replace(capacity, snapshots=min(planned, capacity.snapshots + capacity.batch))
            if not planned:
                self.warn(
                    "no drafts are checked, since this model needs `limits.snapshots` to take them back"
                )
        with ExitStack() as loaded:
            engines = []
            for pipeline in loaded.enter_context(self._pipelines(capacity.pools)):
                stages: Stages = pipeline if STEP in model.functions else PaddedStages(pipeline, capacity)
                speculation = (
                    loaded.enter_context(self._drafting.loaded(stages, capacity)) if self._drafting else None
                )
                engines.append(
                    Engine(stages, model, capacity, prompts_first, speculation, self.manifest.shares_head)
                )
            yield Replicas(engines) if engines[1:] else engines[0]

    @contextmanager
    def service(self, capacity: Capacity, prompts_first: bool = False) -> Iterator[Service]:
        with (
            self.engine(capacity, prompts_first) as engine,
            closing(Service(engine, capacity.batch * self.manifest.replicas)) as service,
        ):
            yield service


def host_job(setup: Setup, job: Callable[[Host], T], stopping: Stopping | None = None) -> T | None:
    """The job's result, or None but in the leader. With `stopping`, the job ends itself on a signal."""
    if (world := current_world()) is None:
        with stopping.on_signals() if stopping else nullcontext():
            return job(Host.here(setup))
    device_map = parse_device_map(setup.devices, setup.bundle.manifest)
    world.device_ids(setup.bundle.manifest)  # a wrong size need not wait for torch
    from sharding.runtime.distributed.cluster import run_in_world

    return run_in_world(
        world, setup.bundle, setup.weights, device_map, lambda *given: job(Host(setup, *given)), stopping
    )
