"""From a plan to the MLIR of each rank: cutting, partitioning and lowering."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch

from sharding.bundle.manifest import FUNCTIONS, InputSpec, Signature, TensorSpec
from sharding.compiler.iree.flags import Machine
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.lower.module import ModuleText, Program, write_module
from sharding.compiler.record import RankRecord, StageRecord
from sharding.ir.encoder import ENCODE
from sharding.ir.graph import Collective, Graph, LayerCall, ModelGraph, Value, dtype_name
from sharding.ir.outline import Outline
from sharding.ir.programs import programs
from sharding.partition.partitioner import partition
from sharding.partition.stages import StageGraph, cut
from sharding.plan.types import Plan, Stage
from sharding.trace.ops import look_up

aten = torch.ops.aten

_KEEPING_VALUES = {aten.view.default, aten._to_copy.default, aten.clone.default, aten.permute.default}


class StageMlir:
    def __init__(self, model: ModelGraph, plan: Plan) -> None:
        entries = [(ENCODE,)] * bool(model.encoder) + [FUNCTIONS[plan.outline.kind]]
        traces = dict(zip(entries, programs(model), strict=True))
        self._graphs = {own: cut(it, [stage.layers for stage in plan.stages]) for own, it in traces.items()}
        self._inputs = {name: _inputs(it, plan.outline) for own, it in traces.items() for name in own}

    def of(self, stage: Stage, machine: Machine) -> tuple[StageRecord, list[ModuleText]]:
        graphs = {own: graph for own, each in self._graphs.items() if (graph := each[stage.index])}
        placements = {name: it.sharded.placement for name, it in stage.weights.items()} | {**stage.states}
        sources, ranks = [], []
        for rank in range(len(stage.devices)):
            cuts = [partition(graph, placements, rank, len(stage.devices)) for graph in graphs.values()]
            written = [
                _program(stage, rank, *named, own.program)
                for named, own in zip(graphs.items(), cuts, strict=True)
            ]
            sources.append(source := write_module(written, _kernels_for(machine)))
            held = (next(filter(None, each)) for each in zip(*(it.states for it in written), strict=True))
            caches = _specs(dict(zip(stage.states, held, strict=True)))
            ranks.append(RankRecord(source.digest, source.parameters, caches))
        gathers = (
            (it.weight, it.location.function if it.location else "") for own in cuts for it in own.gathers
        )
        collectives = Counter(name for own in cuts for name in _collectives(own.program))
        signatures = {name: _signature(graph, stage) for own, graph in graphs.items() for name in own}
        record = StageRecord(
            self._inputs,
            signatures,
            dict(sorted(collectives.items())),
            tuple(dict.fromkeys(gathers)),
            tuple(ranks),
        )
        return record, sources


def _inputs(trace: ModelGraph, outline: Outline) -> tuple[InputSpec, ...]:
    states, bounds = {state.name for state in outline.states}, _row_counts(trace.program)
    return tuple(
        InputSpec(
            **vars(_spec(name, value)), below=bounds.get(value), default=outline.input_defaults.get(name)
        )
        for name, value in trace.inputs.items()
        if name not in states
    )


def _signature(graph: StageGraph, stage: Stage) -> Signature:
    arguments = {name: value for name, value in graph.arguments.items() if name not in stage.states}
    return Signature(_specs(arguments), _specs(graph.results))


def _program(stage: Stage, rank: int, entries: Sequence[str], whole: StageGraph, own: Graph) -> Program:
    local = dict(zip(whole.program.inputs, own.inputs, strict=True))
    # A tied weight has several names and one value; the partitioner goes by the first.
    weights = {
        local[value]: (name, stage.weights[name].sharded.shards[rank])
        for name, value in reversed([*whole.weights.items()])
    }
    states = [local[whole.arguments[name]] if name in whole.arguments else None for name in stage.states]
    return Program(own, dict(reversed(weights.items())), states, entries)


def vector_unit_of(machine: Machine) -> VectorUnit:
    record = machine.record
    return VectorUnit(machine.lanes, machine.registers, record.features, record.architecture, machine.is_amd)


def _kernels_for(machine: Machine) -> Kernels:
    if machine.is_cpu:
        return CpuKernels(vector_unit_of(machine))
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
