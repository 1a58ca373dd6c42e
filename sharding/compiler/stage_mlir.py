"""From a plan to the MLIR of each rank: cutting, partitioning and lowering."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from sharding.bundle.manifest import FUNCTIONS, InputSpec, TensorSpec
from sharding.compiler.iree.flags import Machine
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.lower.module import ModuleText, write_module
from sharding.compiler.record import RankRecord, StageRecord
from sharding.ir.graph import Collective, Graph, LayerCall, ModelGraph, Value, dtype_name
from sharding.partition.partitioner import partition
from sharding.partition.stages import cut
from sharding.plan.types import Plan, Stage
from sharding.trace.ops import look_up

aten = torch.ops.aten

_KEEPING_VALUES = {aten.view.default, aten._to_copy.default, aten.clone.default, aten.permute.default}


class StageMlir:
    def __init__(self, traced: ModelGraph, plan: Plan) -> None:
        self._graphs = cut(traced, [stage.layers for stage in plan.stages])
        self._entries = FUNCTIONS[plan.outline.kind]
        states, defaults = {state.name for state in plan.outline.states}, plan.outline.input_defaults
        bounds = _row_counts(traced.program)
        self._inputs = tuple(
            InputSpec(**vars(_spec(name, value)), below=bounds.get(value), default=defaults.get(name))
            for name, value in traced.inputs.items()
            if name not in states
        )

    def of(self, stage: Stage, machine: Machine) -> tuple[StageRecord, list[ModuleText]]:
        graph, width = self._graphs[stage.index], len(stage.devices)
        placements = {name: placed.sharded.placement for name, placed in stage.weights.items()} | {
            **stage.states
        }
        arguments = {name: value for name, value in graph.arguments.items() if name not in stage.states}
        sources, ranks = [], []
        for rank in range(width):
            own = partition(graph, placements, rank, width)
            local = dict(zip(graph.program.inputs, own.program.inputs, strict=True))
            # A tied weight has several names and one value; the partitioner goes by the first.
            weights = {
                local[value]: (name, stage.weights[name].sharded.shards[rank])
                for name, value in reversed([*graph.weights.items()])
            }
            states = {name: local[graph.arguments[name]] for name in stage.states}
            kernels = _kernels_for(machine)
            source = write_module(
                own.program, dict(reversed(weights.items())), [*states.values()], self._entries, kernels
            )
            sources.append(source)
            ranks.append(RankRecord(source.digest, source.parameters, _specs(states)))
        gathers = tuple(dict.fromkeys((it.weight, it.site.function if it.site else "") for it in own.gathers))
        collectives = dict(sorted(Counter(_collectives(own.program)).items()))
        record = StageRecord(
            self._inputs, _specs(arguments), _specs(graph.results), collectives, gathers, tuple(ranks)
        )
        return record, sources


def _kernels_for(machine: Machine) -> Kernels:
    if machine.is_cpu:
        return CpuKernels(VectorUnit(machine.lanes, machine.registers))
    return GpuKernels(Card(machine.record.driver, machine.record.architecture))


def _spec(name: str, value: Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return TensorSpec(name, dtype_name(value.dtype), shape)


def _specs(values: Mapping[str, Value]) -> tuple[TensorSpec, ...]:
    return tuple(_spec(name, value) for name, value in values.items())


def _collectives(program: Graph) -> Iterator[str]:
    for node in program.nodes:
        if isinstance(node.op, LayerCall):
            yield from _collectives(node.op.body)
        elif isinstance(node.op, Collective):
            yield node.op.name


def _row_counts(program: Graph) -> dict[Value, int]:
    """For each value whose elements go unchanged into an index: the size of what they index."""
    bounds: dict[Value, int] = {}
    for node in reversed(program.nodes):
        found: list[tuple[Value | None, object]] = []
        if node.op is look_up:
            found = [(node.arguments["rows"], node.arguments["weight"].shape[0])]
        elif node.op is aten.index.Tensor:
            found = list(zip(node.arguments["indices"], node.arguments["self"].shape, strict=False))
        elif node.op in (aten.index_select.default, aten.gather.default):
            found = [(node.arguments["index"], node.arguments["self"].shape[node.arguments["dim"]])]
        elif isinstance(node.op, LayerCall):
            found = list(
                zip(node.operands, map(_row_counts(node.op.body).get, node.op.body.inputs), strict=True)
            )
        elif node.op in _KEEPING_VALUES and not node.operands[0].dtype.is_floating_point:
            found = [(node.operands[0], bounds.get(node.results[0]))]
        for value, bound in found:
            if value and isinstance(bound, int):
                bounds[value] = min(bound, bounds.get(value, bound))
    return bounds
