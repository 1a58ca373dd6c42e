"""From a plan to the MLIR of each rank: cutting, partitioning and lowering."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

import torch

from sharding.bundle.manifest import InputSpec, Route, Signature
from sharding.cache import CompileCache
from sharding.compiler.iree.flags import Machine
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.kernels.tensor_cores.compiler import KernelCompiler
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES
from sharding.compiler.lower.module import Chain, ModuleText, Program, write_module
from sharding.compiler.lower.step import HeadProgram, StepProgram
from sharding.compiler.record import RankRecord, StageRecord
from sharding.compiler.signatures import (
    CHOICES,
    padded_inputs,
    padded_signature,
    shared_signatures,
    spec_of,
    specs_of,
    with_choosing,
)
from sharding.compiler.slices import cut_into_slices, joined_signature
from sharding.ir.functions import DRAFT, ENCODE, HEAD, PADDED, STEP, TRUNK
from sharding.ir.graph import ALL_GATHER, CHOOSE_TOKENS, Collective, Graph, LayerCall, ModelGraph, Value
from sharding.ir.outline import Outline
from sharding.ir.programs import programs
from sharding.partition.expert_calls import ExpertCall, ExpertCalls, one_call
from sharding.partition.partitioner import Partitioned, partition
from sharding.partition.stages import StageGraph, cut
from sharding.partition.step_parts import split_at_table, split_head
from sharding.plan.shared_head import table_of_shared_head
from sharding.plan.types import Plan, Stage
from sharding.theta import Lazy
from sharding.theta.placement import Placement, Split
from sharding.trace.ops import look_up

aten = torch.ops.aten

_CHOOSING = {STEP, DRAFT}  # the functions that end in logits, and choose tokens from them
_KEEPING_VALUES = {aten.view.default, aten._to_copy.default, aten.clone.default, aten.permute.default}


class StageMlir:
    """Writes the modules of a plan's stages. Each has a function for every program that goes through it."""

    def __init__(
        self, model: ModelGraph, plan: Plan, store: CompileCache | None = None, jobs: int = 1
    ) -> None:
        """`store` keeps the Triton kernels, of which `jobs` are compiled at once."""
        self._kernel_compiler = cache(partial(KernelCompiler, cache=store or CompileCache(), jobs=jobs))
        self._plan = plan
        traces, layers = programs(model), [stage.layers for stage in plan.stages]
        self._graphs = {name: cut(trace, layers) for name, trace in traces.items()}
        self._inputs = {name: _inputs(trace, plan.outline) for name, trace in traces.items()}
        self._slices: list[str] = []
        if (encoder := plan.outline.encoder) and encoder.takes != "text":
            slices, states = (
                cut_into_slices(traces[ENCODE], encoder, layers),
                {it.name for it in plan.outline.states},
            )
            self._slices, self._graphs = (
                list(slices),
                slices | {name: it for name, it in self._graphs.items() if name != ENCODE},
            )
            for name, each in slices.items():
                taken = next(filter(None, each)).arguments
                self._inputs[name] = tuple(
                    InputSpec(**vars(it)) for it in specs_of(taken) if it.name not in states
                )
        for name in _CHOOSING & traces.keys():
            self._inputs[name] += tuple(InputSpec(**vars(spec)) for spec in CHOICES)
        if STEP in traces:
            self._inputs |= dict.fromkeys(PADDED, padded_inputs(self._inputs[STEP]))
        self._expert_calls: dict[int, ExpertCalls] = {}
        for stage in plan.stages:
            if stage.expert_devices:
                calls = self._expert_calls[stage.index] = ExpertCalls(stage.expert_devices.weights)
                for each in self._graphs.values():
                    each[stage.index] = (graph := each[stage.index]) and calls.take_from(graph)

    def of(self, stage: Stage, machine: Machine) -> tuple[StageRecord, list[ModuleText]]:
        if stage.holds_experts:
            return _of_expert_devices(
                stage, self._expert_calls[stage.index], partial(self._kernels_for, machine)
            )
        graphs = {name: graph for name, each in self._graphs.items() if (graph := each[stage.index])}
        signatures, chains = self._signatures(graphs, stage), []
        if slices := {name: signatures[name] for name in self._slices if name in signatures}:
            signatures[ENCODE] = joined_signature(
                list(slices.values()), [it.name for it in self._inputs[ENCODE]]
            )
            chains.append(Chain(ENCODE, signatures[ENCODE], slices))
        placements, sources, ranks = _placements(stage), [], []
        for rank in range(len(stage.devices)):
            cuts = {
                name: partition(graph, placements, rank, len(stage.devices), _logits(name, graph))
                for name, graph in graphs.items()
            }
            written = [_program(stage, name, graphs[name], own, signatures) for name, own in cuts.items()]
            if shared := self._shared_head(stage):
                program, function, signatures[function] = shared
                written = list({it.name: it for it in (*written, program)}.values())
            sources.append(source := write_module(written, chains, self._kernels_for(machine)))
            held = (next(filter(None, each)) for each in zip(*(it.states for it in written), strict=True))
            caches = specs_of(dict(zip(stage.states, held, strict=True)))
            ranks.append(RankRecord(source.digest, source.parameters, caches))
        gathers = (
            (it.weight, it.location.function if it.location else "")
            for own in cuts.values()
            for it in own.gathers
        )
        collectives = Counter(
            name for program in written if program.name != DRAFT for name in _collectives_of_a_call(program)
        )
        record = StageRecord(
            self._inputs,
            signatures,
            dict(sorted(collectives.items())),
            tuple(dict.fromkeys(gathers)),
            tuple(ranks),
        )
        return record, sources

    def _shared_head(self, stage: Stage) -> tuple[Program, str, Signature] | None:
        """The first stage's `head`, or the last stage's `step` with `trunk`; and the function that is new."""
        plan, table = self._plan, table_of_shared_head(self._plan)
        if not table or 0 < stage.index < len(plan.stages) - 1:
            return None
        last, graph = plan.stages[-1], self._graphs[STEP][-1]
        if not graph or not plan.outline.head or plan.outline.head not in graph.weights:
            return None
        own = partition(graph, _placements(last), 0, 1, _logits(STEP, graph))
        program = _program(last, STEP, graph, own, self._signatures({STEP: graph}, last))
        step, at = program.graph, graph.program.inputs.index(graph.weights[plan.outline.head])
        assert isinstance(step, StepProgram)
        if not (shared := step.head and split_at_table(step.head, own.program.inputs[at])):
            return None
        trunk, head = shared_signatures(step.flat, shared.trunk.outputs[0])
        if stage.index:
            return replace(program, graph=replace(step, trunk=shared.trunk)), TRUNK, trunk
        weights = {shared.table: (table, stage.weights[table].sharded.shards[0])}
        return Program(HEAD, HeadProgram(shared.head, head), weights, [None] * len(stage.states)), HEAD, head

    def _signatures(self, graphs: Mapping[str, StageGraph], stage: Stage) -> dict[str, Signature]:
        signatures = {name: _signature(name, graph, stage) for name, graph in graphs.items()}
        if STEP in graphs:
            signatures |= dict.fromkeys(PADDED, padded_signature(signatures[STEP], self._inputs[STEP]))
        return signatures

    def _kernels_for(self, machine: Machine) -> Kernels:
        if machine.is_cpu:
            return CpuKernels(vector_unit_of(machine))
        card = Card(machine.record.driver, machine.record.architecture)
        if not machine.triton:
            return GpuKernels(card)
        compiler = self._kernel_compiler(machine.triton)
        return GpuKernels(card, Embedded(card, FAMILIES[card.architecture], compiler))


def _of_expert_devices(
    group: Stage, calls: ExpertCalls, kernels: Callable[[], Kernels]
) -> tuple[StageRecord, list[ModuleText]]:
    """Their modules have a function for each call, and no state."""
    whole, width = calls.graph(), len(group.devices)
    placements = _placements(group)
    routes = tuple(_route(group, number, call) for number, call in enumerate(calls.calls))
    sources = []
    for rank in range(width):
        own = partition(whole, placements, rank, width)
        weights = _local_weights(group, whole, own)
        written = [
            Program(it.function, one_call(own.program, at), weights, ()) for at, it in enumerate(routes)
        ]
        sources.append(write_module(written, (), kernels()))
    signatures = {
        route.function: Signature(specs_of({"rows": call.rows}), specs_of({"rows": call.node.results[0]}))
        for route, call in zip(routes, calls.calls, strict=True)
    }
    ranks = tuple(RankRecord(source.digest, source.parameters, ()) for source in sources)
    return StageRecord({}, signatures, {}, (), ranks, routes), sources


def _placements(stage: Stage) -> dict[str, Placement]:
    return {name: it.sharded.placement for name, it in stage.weights.items()} | {**stage.states}


def _route(group: Stage, number: int, call: ExpertCall) -> Route:
    sharded = group.weights[call.matrices].sharded
    starts = [own[0][0] for own in sharded.placement.ranges] if isinstance(sharded.placement, Split) else [0]
    return Route(f"experts_{number}", call.choices, (*starts, sharded.shape[0]))


def _inputs(trace: ModelGraph, outline: Outline) -> tuple[InputSpec, ...]:
    states, bounds = {state.name for state in outline.states}, _row_counts(trace.program)
    if outline.encoder and outline.encoder.takes == "image" and "tokens" in trace.inputs:
        bounds[trace.inputs["tokens"]] = outline.sizes["vocab"]  # they reach the table among images' marks
    return tuple(
        InputSpec(
            **vars(spec_of(name, value)), below=bounds.get(value), default=outline.input_defaults.get(name)
        )
        for name, value in trace.inputs.items()
        if name not in states
    )


def _logits(name: str, graph: StageGraph) -> Value | None:
    """Those from which this stage chooses tokens."""
    return graph.results.get("logits") if name in _CHOOSING else None


def _signature(name: str, graph: StageGraph, stage: Stage) -> Signature:
    arguments = {name: value for name, value in graph.arguments.items() if name not in stage.states}
    signature = Signature(specs_of(arguments), specs_of(graph.results))
    return with_choosing(signature) if _logits(name, graph) else signature


def _local_weights(stage: Stage, whole: StageGraph, own: Partitioned) -> dict[Value, tuple[str, Lazy]]:
    """A tied weight has several names and one value; the partitioner goes by the first."""
    local = dict(zip(whole.program.inputs, own.program.inputs, strict=True))
    weights: dict[Value, tuple[str, Lazy]] = {}
    for weight, value in whole.weights.items():
        weights.setdefault(local[value], (weight, stage.weights[weight].sharded.shards[own.index]))
    return weights


def _program(
    stage: Stage, name: str, whole: StageGraph, own: Partitioned, signatures: Mapping[str, Signature]
) -> Program:
    local = dict(zip(whole.program.inputs, own.program.inputs, strict=True))
    weights = _local_weights(stage, whole, own)
    states = [local[whole.arguments[it]] if it in whole.arguments else None for it in stage.states]
    if name not in _CHOOSING:
        return Program(name, own.program, weights, states)
    arguments = {it: local[value] for it, value in whole.arguments.items() if it not in stage.states}
    layers, head = own.program, None
    if logits := _logits(name, whole):
        layers, head = split_head(own, arguments["wanted"], logits.shape[1])
    step = StepProgram(
        layers, head, arguments, signatures[name], signatures[PADDED[0]] if name == STEP else None
    )
    return Program(name, step, weights, states)


def vector_unit_of(machine: Machine) -> VectorUnit:
    record = machine.record
    return VectorUnit(machine.lanes, machine.registers, record.features, record.architecture, machine.is_amd)


def _collectives_of_a_call(program: Program) -> Iterator[str]:
    """Of a `step`, those of a call that keeps no whole logits."""
    if isinstance(step := program.graph, Graph):
        return _collectives(step)
    if isinstance(step, HeadProgram):  # its stage has one rank
        return iter(())
    graphs = [step.layers, *((step.head.logits, step.head.choosing) if step.head else ())]
    return (name for graph in graphs for name in _collectives(graph))


def _collectives(program: Graph) -> Iterator[str]:
    for node in program.nodes:
        if isinstance(node.op, LayerCall):
            yield from _collectives(node.op.body)
        elif isinstance(node.op, Collective):
            yield node.op.name
        elif node.op is CHOOSE_TOKENS and node.arguments["ranks"] > 1:
            yield from (ALL_GATHER.name, ALL_GATHER.name)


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
