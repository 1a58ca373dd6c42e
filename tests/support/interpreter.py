"""Runs partitioned programs in torch, all ranks in step, with real collectives between them."""

import sympy
import torch

from sharding.ir.graph import ALL_REDUCE, Collective, Constant, LayerCall, Table, Value, map_leaves
from sharding.partition.partitioner import partition
from sharding.partition.stages import cut
from sharding.verify.streaming import as_torch


def run_plan(plan, traced, inputs, sizes):
    """The model's outputs as the last stage's first rank has them, and all the gathers on the way."""
    gathers, handed = [], {}
    for stage, graph in zip(plan.stages, cut(traced, [stage.layers for stage in plan.stages]), strict=True):
        placements = {name: it.sharded.placement for name, it in stage.weights.items()} | stage.states
        ranks = []
        for rank in range(len(stage.devices)):
            own = partition(graph, placements, rank, len(stage.devices))
            gathers += own.gathers
            given = {value: (inputs | handed).get(name) for name, value in graph.arguments.items()}
            for name, value in reversed(graph.weights.items()):
                given[value] = as_torch(stage.weights[name].sharded.shards[rank].read())
            tensors = [
                torch.zeros(shape_of(local, sizes)) if given[whole] is None else given[whole]  # a cache
                for whole, local in zip(graph.program.inputs, own.program.inputs, strict=True)
            ]
            ranks.append(interpret(own.program, tensors, sizes))
        first, *others = in_step(ranks)
        for other in others:
            torch.testing.assert_close(other, first, equal_nan=True)
        handed = dict(zip(graph.results, first, strict=True))
    return handed, gathers


def shape_of(value, sizes):
    return [evaluate(size, sizes) for size in value.shape]


def evaluate(size, sizes):
    return (
        int(size.xreplace({it: sizes[it.name] for it in size.free_symbols}))
        if isinstance(size, sympy.Expr)
        else size
    )


def interpret(program, inputs, sizes):
    """Yields each collective with its operand, is sent the result, and returns the outputs."""
    known = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        arguments = map_leaves(
            node.arguments, lambda it: known[it] if isinstance(it, Value) else evaluate(it, sizes)
        )
        if isinstance(node.op, LayerCall):
            results = yield from interpret(node.op.body, arguments["inputs"], sizes)
        elif isinstance(node.op, Collective):
            results = yield node.op, arguments["self"]
        elif isinstance(node.op, Constant | Table):
            results = node.op.data if isinstance(node.op, Constant) else torch.tensor(node.op.values).int()
        else:
            results = node.op(**arguments)
        for value, tensor in zip(
            node.results, [results] if torch.is_tensor(results) else results, strict=True
        ):
            assert (list(tensor.shape), tensor.dtype) == (shape_of(value, sizes), value.dtype), node.op
            known[value] = tensor.contiguous()
    return [known[value] for value in program.outputs]


def in_step(ranks):
    answer = None
    while True:
        asked, finished = [], []
        for rank in ranks:
            try:
                asked.append(rank.send(answer))
            except StopIteration as stop:
                finished.append(stop.value)
        if finished:
            assert not asked, "some ranks wait for others that have ended"
            return finished
        (collective,) = {collective for collective, _ in asked}
        parts = torch.stack([tensor for _, tensor in asked])
        answer = parts.sum(0) if collective == ALL_REDUCE else parts
