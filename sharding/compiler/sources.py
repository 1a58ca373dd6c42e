"""From a plan to the MLIR of each rank: tracing, cutting, partitioning and lowering."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from sharding.bundle.manifest import InputSpec, TensorSpec
from sharding.compiler.kernels.cpu import CpuKernels
from sharding.compiler.kernels.gpu import GpuKernels
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.kernels.vectors import VectorUnit
from sharding.compiler.module import Source, write_module
from sharding.compiler.record import RankRecord, StageRecord
from sharding.compiler.target import Machine
from sharding.graph.partition import partition
from sharding.graph.program import Call, Collective, Program, Value, dtype_name
from sharding.graph.rewrites import look_up
from sharding.graph.stages import cut
from sharding.graph.subjects import family_subject
from sharding.graph.trace import Trace, trace
from sharding.models.settings import read_settings
from sharding.plan.types import Stage
from sharding.prepare import Prepared

aten = torch.ops.aten

_ENCODER_DEFAULTS = {"token_type_ids": 0}
_KEEPING_VALUES = {aten.view.default, aten._to_copy.default, aten.clone.default, aten.permute.default}


def trace_of(prepared: Prepared) -> Trace:
    plan = prepared.plan
    return prepared.trace or trace(
        family_subject(read_settings(prepared.theta.config), plan.outline), plan.config.dtype
    )


class Sources:
    def __init__(self, prepared: Prepared) -> None:
        traced, plan = trace_of(prepared), prepared.plan
        self._graphs = cut(traced, [stage.layers for stage in plan.stages])
        caches = {cache.name for cache in plan.outline.caches}
        self._entries = ("prefill", "decode") if caches else ("forward",)
        bounds = _row_counts(traced.program)
        defaults = {} if plan.config.model else _ENCODER_DEFAULTS
        self._inputs = tuple(
            InputSpec(**vars(_spec(name, value)), below=bounds.get(value), default=defaults.get(name))
            for name, value in traced.inputs.items()
            if name not in caches
        )

    def of(self, stage: Stage, machine: Machine) -> tuple[StageRecord, list[Source]]:
        graph, width = self._graphs[stage.index], len(stage.devices)
        placements = {name: placed.sharded.placement for name, placed in stage.weights.items()} | {
            **stage.caches
        }
        arguments = {name: value for name, value in graph.arguments.items() if name not in stage.caches}
        sources, ranks = [], []
        for rank in range(width):
            own = partition(graph, placements, rank, width)
            local = dict(zip(graph.program.inputs, own.program.inputs, strict=True))
            # A tied weight has several names and one value; the partitioner goes by the first.
            weights = {
                local[value]: (name, stage.weights[name].sharded.shards[rank])
                for name, value in reversed([*graph.weights.items()])
            }
            caches = {name: local[graph.arguments[name]] for name in stage.caches}
            kernels = _kernels_for(machine)
            source = write_module(
                own.program, dict(reversed(weights.items())), [*caches.values()], self._entries, kernels
            )
            sources.append(source)
            ranks.append(RankRecord(source.digest, source.parameters, _specs(caches)))
        gathers = tuple(dict.fromkeys((it.weight, it.site.function if it.site else "") for it in own.gathers))
        collectives = dict(sorted(Counter(_collectives(own.program)).items()))
        record = StageRecord(
            self._inputs, _specs(arguments), _specs(graph.results), collectives, gathers, tuple(ranks)
        )
        return record, sources


def _kernels_for(machine: Machine) -> Kernels:
    if machine.is_cpu:
        return CpuKernels(VectorUnit(machine.lanes, machine.registers))
    return GpuKernels(has_tuned_products=machine.record.driver in ("cuda", "hip"))


def _spec(name: str, value: Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return TensorSpec(name, dtype_name(value.dtype), shape)


def _specs(values: Mapping[str, Value]) -> tuple[TensorSpec, ...]:
    return tuple(_spec(name, value) for name, value in values.items())


def _collectives(program: Program) -> Iterator[str]:
    for node in program.nodes:
        if isinstance(node.op, Call):
            yield from _collectives(node.op.body)
        elif isinstance(node.op, Collective):
            yield node.op.name


def _row_counts(program: Program) -> dict[Value, int]:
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
        elif isinstance(node.op, Call):
            found = list(
                zip(node.operands, map(_row_counts(node.op.body).get, node.op.body.inputs), strict=True)
            )
        elif node.op in _KEEPING_VALUES and not node.operands[0].dtype.is_floating_point:
            found = [(node.operands[0], bounds.get(node.results[0]))]
        for value, bound in found:
            if value and isinstance(bound, int):
                bounds[value] = min(bound, bounds.get(value, bound))
    return bounds
