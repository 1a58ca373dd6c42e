"""Running under torchrun: one device in each process, and the request in the leader."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.encoding import encode
from sharding.bundle.manifest import Manifest
from sharding.bundle.weights import fetch_for, fingerprint
from sharding.errors import InputError
from sharding.frontends.fit import weights_unless_packed
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import DeviceMap, bind_device
from sharding.runtime.device.cores import cores_named
from sharding.runtime.device.hal import CPU_DRIVERS
from sharding.runtime.device.loaded import LoadedDevice, Values
from sharding.runtime.device.worker import Worker
from sharding.runtime.distributed.gloo import Group, Message, joined
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.distributed.watch import Watch
from sharding.runtime.distributed.world import LEADER, World
from sharding.runtime.engine.pipeline import Lane, Launch, Pipeline
from sharding.theta import Theta

T = TypeVar("T")

_END = Message({"function": None})


def run_in_world(
    world: World,
    bundle: Bundle,
    weights: str | None,
    device_map: DeviceMap,
    job: Callable[[Theta | None, Launch], T],
    stopping: Stopping | None = None,
) -> T | None:
    """The leader does `job` and gives its result. Every other process serves it, and gives None."""
    ids = world.device_ids(bundle.manifest)
    with joined(world):
        watch = Watch(world, ids, stopping)

        def work() -> T | None:
            _check_same_bundle(world, bundle)
            theta = weights_unless_packed(bundle, weights)
            _check_same_weights(world, bundle, theta)
            member = _Member(world, bundle, theta, device_map, watch)
            if world.process == LEADER:
                return job(theta, member.lead)
            member.follow()
            return None

        return watch.supervise(work)


def _check_same_bundle(world: World, bundle: Bundle) -> None:
    digests = _compare_notes(world, _digest(bundle.manifest))
    if odd := next((process for process, digest in enumerate(digests) if digest != digests[0]), None):
        raise InputError(
            f"torchrun's ranks 0 and {odd} hold different bundles",
            hint="give every host a copy of one export, or its share from `shardc pack --devices`",
        )


def _check_same_weights(world: World, bundle: Bundle, theta: Theta | None) -> None:
    weights = bundle.manifest.weights
    marks = _compare_notes(
        world, (weights.fingerprint or "") if theta is None else fingerprint(theta, weights)
    )
    first_of_kind: dict[str, int] = {}  # a commit cannot be compared with a sample
    for process, mark in enumerate(marks):
        first = first_of_kind.setdefault(mark.partition(":")[0], process)
        if mark != marks[first]:
            raise InputError(
                f"torchrun's ranks {first} and {process} hold different weights",
                hint="run, or pack, every host's share from the same checkpoint",
            )


def _compare_notes(world: World, note: str) -> list[str]:
    notes = Group(world).exchange(np.array(note.encode(), "S128"), np.stack)
    return [each.decode() for each in notes]


def _digest(manifest: Manifest) -> str:
    """Of what all shares of one export have in common."""
    common = replace(
        manifest,
        model=replace(manifest.model, factory=None),
        weights=replace(manifest.weights, location=None, fingerprint=None),
        stages=tuple(
            replace(stage, devices=tuple(replace(device, archive=None) for device in stage.devices))
            for stage in manifest.stages
        ),
        files=(),
    )
    return hashlib.sha256(encode(common)).hexdigest()


class _Member:
    """One process. Calls go from the leader to the first stage, on from stage to stage, and back."""

    def __init__(
        self, world: World, bundle: Bundle, theta: Theta | None, device_map: DeviceMap, watch: Watch
    ) -> None:
        manifest, ids = bundle.manifest, world.device_ids(bundle.manifest)
        self._bundle, self._theta, self._watch = bundle, theta, watch
        self._stages = [[ids.index(device.id) for device in stage.devices] for stage in manifest.stages]
        self._index = next(index for index, members in enumerate(self._stages) if world.process in members)
        self._rank = self._stages[self._index].index(world.process)
        places = _compare_notes(world, cores_named())
        is_cpu = [stage.target.driver in CPU_DRIVERS for stage in manifest.stages]
        # Processes that are bound to other cores take none of this one's.
        on_same_cores = [it for it, place in enumerate(places) if place == places[world.process]]
        rivals = on_same_cores if is_cpu[self._index] else list(world.neighbours)
        self._binding = bind_device(manifest, ids[world.process], device_map, [ids[it] for it in rivals])
        # Stages on the same cores keep them busy in turn. Parts of a batch would each read all the weights.
        units = (
            frozenset(places[it] for it in members) if is_cpu[at] else at
            for at, members in enumerate(self._stages)
            if manifest.stages[at].results  # an encoder's own stages take no part in a step
        )
        self._depth = len(self._stages) if "local-sync" in device_map.values() else len(set(units))
        self._calls, self._results = Group.for_steps(world), Group.for_steps(world)
        self._own_stage = [Group(world, members) for members in self._stages][self._index]

    @contextmanager
    def lead(self, pools: PoolSizes) -> Iterator[Pipeline]:
        rank = self._load(pools)
        served = self._watch.alongside(lambda: self._serve(rank))
        lanes = [Lane([self._send], Worker("send")), Lane([self._receive], Worker("receive"))]
        yield Pipeline(
            lanes, self._depth, [(name, lanes) for name in self._bundle.manifest.model.encode_slices]
        )
        for process in self._stages[0]:
            self._calls.send(process, _END)
        served.result()

    def follow(self) -> None:
        self._serve(self._load(PoolSizes()))

    def _load(self, pools: PoolSizes) -> LoadedDevice:
        """The leader's pool sizes count; until it has checked the request, the others wait here."""
        pools = PoolSizes(*self._calls.exchange(np.array(pools), lambda each: each[LEADER]).tolist())
        stage = self._bundle.manifest.stages[self._index]
        device = stage.devices[self._rank]
        if self._theta is not None:
            fetch_for(self._theta, [device])
        rank = LoadedDevice(
            self._bundle, stage, device, self._theta, self._binding, pools, self._own_stage.exchange
        )
        rank.connect()
        self._calls.barrier()
        self._watch.all_loaded()
        return rank

    def _send(self, function: str, inputs: Values) -> Values:
        for process in self._stages[0]:
            self._calls.send(process, Message({"function": function}, inputs))
        return {}

    def _receive(self, function: str, inputs: Values) -> Values:
        return self._results.receive(self._stages[-1][0]).values

    def _serve(self, rank: LoadedDevice) -> None:
        manifest, index = self._bundle.manifest, self._index
        before = self._stages[index - 1] if index else [LEADER]
        is_last = index + 1 == len(self._stages)
        # All ranks have the same results, so they share the work of handing them on.
        after = [] if is_last else self._stages[index + 1][self._rank :: len(self._stages[index])]
        answers = is_last and self._rank == 0
        functions = manifest.model.functions
        later = [
            own for it in manifest.stages[index + 1 :] for name in functions if (own := it.signature(name))
        ]
        passed = {spec.name for inputs in functions.values() for spec in inputs}
        passed &= {spec.name for it in later for spec in it.arguments}
        while (call := self._calls.receive(before[self._rank % len(before)])).fields != _END.fields:
            results = rank.call(call.fields["function"], call.values, read=bool(after) or answers)
            for process in after:
                inputs = {name: array for name, array in call.values.items() if name in passed}
                self._calls.send(process, Message(call.fields, inputs | results))
            if answers:
                self._results.send(LEADER, Message(values=results))
        for process in after:
            self._calls.send(process, _END)
        self._results.barrier()
        rank.disconnect()
