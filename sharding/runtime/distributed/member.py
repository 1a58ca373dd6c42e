"""One process of a world, with its device. Calls go from the leader through a replica's stages, and back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Manifest, Stage
from sharding.bundle.replicas import replicas_of
from sharding.bundle.weights import fetch_for
from sharding.ir.functions import HEAD
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.assignment import DeviceMap, bind_device
from sharding.runtime.device.collectives import Abandoned
from sharding.runtime.device.cores import cores_named
from sharding.runtime.device.experts import ROWS, Answer, ExpertRouter, served_by
from sharding.runtime.device.hal import CPU_DRIVERS
from sharding.runtime.device.loaded import LoadedDevice, Values
from sharding.runtime.device.worker import Worker
from sharding.runtime.distributed.every_stage import with_earlier_results
from sharding.runtime.distributed.groups import Group, Message, StageGroup
from sharding.runtime.distributed.transport import Disconnected, Transport
from sharding.runtime.distributed.watch import Watch
from sharding.runtime.distributed.world import LEADER
from sharding.runtime.engine.dropping import MARK, is_dropped
from sharding.runtime.engine.pipeline import Lane, Pipeline, routes_of
from sharding.theta import Theta
from sharding.theta.layout import Array

_END = Message({"function": None})


def compare_notes(transport: Transport, note: str) -> list[str]:
    """Every process's."""
    notes = Group(transport).exchange(np.array(note.encode(), "S128"), np.stack)
    return [each.decode() for each in notes]


class Member:
    def __init__(
        self, transport: Transport, bundle: Bundle, theta: Theta | None, device_map: DeviceMap, watch: Watch
    ) -> None:
        world, self._replicas = transport.world, replicas_of(bundle)
        self._theta, self._watch, self._device_map = theta, watch, device_map
        self._ids = world.device_ids(bundle.manifest)
        self._bundle, self._index, self._group = next(
            (replica, index, group)
            for replica in self._replicas
            for index, stage in enumerate(replica.manifest.stages)
            for group in stage.groups
            if world.process in self._processes(group)
        )
        self._stage = self._bundle.manifest.stages[self._index]
        self._rank = self._processes(self._group).index(world.process)
        self._places = places = compare_notes(transport, cores_named())
        # Processes that are bound to other cores take none of this one's.
        on_same_cores = [it for it, place in enumerate(places) if place == places[world.process]]
        rivals = on_same_cores if self._group.target.driver in CPU_DRIVERS else world.neighbours
        self._binding = bind_device(
            bundle.manifest, self._ids[world.process], device_map, [self._ids[it] for it in rivals]
        )
        self._calls, self._results = Group.for_steps(transport), Group.for_steps(transport)
        has_experts = any(stage.experts for stage in bundle.manifest.stages)
        self._with_experts = Group.for_steps(transport) if has_experts else self._calls
        hosts = list(map(int, compare_notes(transport, str(world.neighbours[0]))))
        for stage in (it for replica in self._replicas for it in replica.manifest.stages):
            ranks = StageGroup(transport, self._processes(stage), hosts)
            if stage is self._stage:
                self._ranks = ranks

    def _processes(self, group: Stage) -> list[int]:
        """By rank."""
        return [self._ids.index(device.id) for device in group.devices]

    @contextmanager
    def lead(self, pools: PoolSizes) -> Iterator[Sequence[Pipeline]]:
        rank = self._load(pools)
        served = self._watch.alongside(lambda: self._serve(rank))
        yield [self._pipeline(replica.manifest) for replica in self._replicas]
        for process in (
            it for replica in self._replicas for it in self._processes(replica.manifest.stages[0])
        ):
            self._calls.send(process, _END)
        served.result()

    def follow(self) -> None:
        self._serve(self._load(PoolSizes()))

    def _pipeline(self, manifest: Manifest) -> Pipeline:
        first, last = (self._processes(manifest.stages[at]) for at in (0, -1))

        def send(function: str, inputs: Values) -> Values:
            if first[1:]:  # only this process would see the mark change, and a stage's ranks must agree
                inputs = {name: array for name, array in inputs.items() if name != MARK}
            for process in first:
                self._calls.send(process, Message({"function": function}, inputs))
            return {}

        def receive(process: int, function: str, inputs: Values) -> Values:
            return self._results.receive(process).values

        lanes = [Lane([send], Worker("send")), Lane([partial(receive, last[0])], Worker("receive"))]

        def lanes_of(function: str) -> list[Lane]:
            if function == HEAD:
                return [lanes[0], Lane([partial(receive, first[0])], Worker("receive heads"))]
            return lanes

        return Pipeline(lanes, self._depth(manifest), routes_of(manifest, lanes_of))

    def _depth(self, manifest: Manifest) -> int:
        """Stages on the same cores work in turn. Parts of a batch would each read all the weights."""
        if "local-sync" in self._device_map.values():
            return len(manifest.stages)
        units = (
            frozenset(self._places[it] for it in self._processes(stage))
            if stage.target.driver in CPU_DRIVERS
            else at
            for at, stage in enumerate(manifest.stages)
            if stage.results  # an encoder's own stages take no part in a step
        )
        return len(set(units))

    def _load(self, pools: PoolSizes) -> LoadedDevice:
        """The leader's pool sizes count; until it has checked the request, the others wait here."""
        pools = PoolSizes(*self._calls.exchange(np.array(pools), lambda each: each[LEADER]).tolist())
        device, router = self._group.devices[self._rank], None
        if self._theta is not None:
            fetch_for(self._theta, [device])
        if self._group.experts:
            asks = {rank: partial(self._ask, process) for rank, process in self._expert_processes().items()}
            router = ExpertRouter(self._group.experts, asks)
        exchange = self._ranks.exchange
        rank = LoadedDevice(
            self._bundle, self._group, device, self._theta, self._binding, pools, exchange, None, router
        )
        if self._group is self._stage:
            rank.connect(calls=self._ranks.native_calls())
        self._calls.barrier()
        self._watch.all_loaded()
        return rank

    def _expert_processes(self) -> dict[int, int]:
        """Those that this rank talks to, by their own ranks."""
        processes = self._processes(self._stage.groups[-1])
        return {rank: processes[rank] for rank in served_by(self._stage, self._rank)}

    def _ask(self, process: int, function: str, rows: Array) -> Answer:
        self._with_experts.send(process, Message({"function": function}, {ROWS: rows}))
        return lambda: self._with_experts.receive(process).values[ROWS]

    def _serve(self, rank: LoadedDevice) -> None:
        try:
            (self._serve_stage if self._group is self._stage else self._serve_experts)(rank)
        except Abandoned:
            raise Disconnected("a collective failed") from None
        self._results.barrier()
        rank.disconnect()

    def _serve_experts(self, rank: LoadedDevice) -> None:
        ranks = self._processes(self._stage)
        asking = ranks[self._rank % len(ranks)]
        while (call := self._with_experts.receive(asking)).fields != _END.fields:
            self._with_experts.send(asking, Message(values=rank.call(call.fields["function"], call.values)))

    def _serve_stage(self, rank: LoadedDevice) -> None:
        manifest, index = self._bundle.manifest, self._index
        stages = list(map(self._processes, manifest.stages))
        before = stages[index - 1] if index else [LEADER]
        is_last = index + 1 == len(stages)
        # All ranks have the same results, so they share the work of handing them on.
        after = [] if is_last else stages[index + 1][self._rank :: len(stages[index])]
        answers = is_last and self._rank == 0
        functions = manifest.model.functions
        later = [
            found
            for it in manifest.stages[index + 1 :]
            for name in functions
            if (found := it.signature(name))
        ]
        passed = {spec.name for inputs in functions.values() for spec in inputs}
        passed &= {spec.name for it in later for spec in it.arguments}
        while (call := self._calls.receive(before[self._rank % len(before)])).fields != _END.fields:
            if call.fields["function"] == HEAD:  # it finishes the last stage's step
                ending = with_earlier_results(len(stages) - 1, call.values, rank.call(HEAD, call.values))
                self._results.send(LEADER, Message(values=ending))
                continue
            results: Values = {}
            if not is_dropped(call.values):
                own = rank.call(call.fields["function"], call.values, read=bool(after) or answers)
                results = with_earlier_results(index, call.values, own)
            inputs = {name: array for name, array in call.values.items() if name in passed}
            onward = {MARK: call.values[MARK]} if is_dropped(call.values) else {**inputs, **results}
            for process in after:
                self._calls.send(process, Message(call.fields, onward))
            if answers:
                self._results.send(LEADER, Message(values=results))
        for process in after:
            self._calls.send(process, _END)
        for process in self._expert_processes().values():
            self._with_experts.send(process, _END)
