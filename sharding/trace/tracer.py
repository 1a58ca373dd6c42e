"""From a single-device torch module to a program, with no weights read and no data computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.errors import InputError, ShardcError
from sharding.ir.functions import FORWARD
from sharding.ir.graph import Graph, ModelGraph, needed_for
from sharding.ir.outline import State
from sharding.ir.source_location import refusal
from sharding.trace.declared_state import DeclaredStates, provider
from sharding.trace.layer_calls import LayerCalls
from sharding.trace.minimums import shortest
from sharding.trace.model_code import blaming_the_model
from sharding.trace.recorder import Recorder
from sharding.trace.replacing import replaced
from sharding.trace.sizes import DYNAMIC_HINT, Point, Sizes, describe
from sharding.trace.torch_private import CALL, tracing
from sharding.trace.weights import weights_replaced


@dataclass(frozen=True)
class Traceable:
    """A model, and how to call it."""

    module: nn.Module
    layers: Sequence[nn.Module]
    inputs: tuple[InputSpec, ...]
    limits: Mapping[str, int]  # of every name in the inputs' shapes
    call: Callable[[dict[str, Tensor]], dict[str, Tensor]]  # from inputs to outputs, by name
    shared: tuple[str, ...] = ()  # the inputs that the host gives to any stage that wants them
    states: tuple[State, ...] = ()  # further inputs, by their names, which stay on a device
    minimums: Mapping[str, int] = field(default_factory=dict)  # of the sizes that cannot be 1
    drops_unread: bool = False  # a layer's call takes only what the layer reads, not all that it is passed
    span: range | None = None  # of the layers, those that `call` goes through; by default all
    name: str = FORWARD  # of the function that it becomes
    programs: Mapping[str, "Traceable"] = field(default_factory=dict)  # other ways to call the same module


def trace(traceable: Traceable, dtype: str) -> ModelGraph:
    """The graph, with float weights and inputs in `dtype`, for every size up to the limits."""
    try:
        result, sizes = _trace(traceable, getattr(torch, dtype))
    except InputError as failure:  # perhaps the example sizes are too short for its convolutions
        result, sizes = _trace_long(traceable, getattr(torch, dtype), failure)
    if (minimums := shortest(result.program, traceable.limits, traceable.minimums)) != sizes.minimums:
        traceable = replace(traceable, minimums=minimums)
        result, sizes = _trace(traceable, getattr(torch, dtype))
    sizes.check_assumptions()
    for branch in sizes.branches.values():
        try:
            other, _ = _trace(traceable, getattr(torch, dtype), branch.otherwise_at)
        except ShardcError:
            other = None
        if other is None or other.program.digest != result.program.digest:
            cause = f"it tests {branch.condition}, and does something else at {describe(branch.otherwise_at)}"
            raise refusal(cause, branch.location, DYNAMIC_HINT)
    others = {name: trace(replace(it, name=name), dtype) for name, it in traceable.programs.items()}
    return replace(result, minimums=minimums, programs=others)


def _trace_long(traceable: Traceable, dtype: torch.dtype, failure: InputError) -> tuple[ModelGraph, Sizes]:
    if isinstance(failure.__cause__, RuntimeError | ValueError):
        long = {name: limit for name, limit in traceable.limits.items() if name != "batch"}
        with suppress(InputError):
            result, sizes = _trace(replace(traceable, minimums=long), dtype)
            if shortest(result.program, traceable.limits, traceable.minimums) != traceable.minimums:
                return result, sizes
    raise failure


def _trace(
    traceable: Traceable, dtype: torch.dtype, branch_at: Point | None = None
) -> tuple[ModelGraph, Sizes]:
    sizes = Sizes(traceable.limits, traceable.minimums, branch_at)
    fakes, recorder = sizes.torch.fakes, Recorder(sizes)
    scope = recorder.scope

    def declare(_: list[str], weight: Tensor) -> Tensor:
        tensor = sizes.torch.fake_tensor(weight.shape, dtype if weight.is_floating_point() else weight.dtype)
        scope.bind(tensor, recorder.value_like(tensor), is_weight=True)
        return tensor

    def blank(shape: Sequence[int | str], element: str | None) -> Tensor:
        return torch.empty(
            list(map(sizes.symbolic, shape)), dtype=getattr(torch, element) if element else dtype
        )

    with tracing(), ExitStack() as changes:
        weights = changes.enter_context(weights_replaced(traceable.module, declare))
        changes.enter_context(sizes.watching_branches())
        with fakes:
            given = {it.name: blank(it.shape, it.dtype) for it in traceable.inputs}
            states = {it.name: blank(it.dimensions, it.dtype) for it in traceable.states}
        inputs = {name: recorder.value_like(tensor) for name, tensor in (given | states).items()}
        for name, tensor in (given | states).items():
            scope.bind(tensor, inputs[name])
        declared = DeclaredStates(blank)
        calls = LayerCalls(
            recorder, declared, [given[name] for name in traceable.shared], traceable.drops_unread
        )
        changes.enter_context(_layers_replaced(traceable.layers, calls))
        changes.callback(provider.reset, provider.set(calls.provide))
        with blaming_the_model(), fakes, recorder:
            results = traceable.call(
                {name: _floats_as(tensor, dtype) for name, tensor in given.items()} | states
            )
            outputs = {name: scope.read(tensor) for name, tensor in results.items()}
    inputs |= {name: scope.read(tensor) for name, tensor in declared.tensors.items()}
    nodes = needed_for(outputs.values(), scope.nodes)
    read = {*outputs.values(), *(operand for node in nodes for operand in node.operands)}
    used = {name: value for name, tensor in weights.items() if (value := scope.read(tensor)) in read}
    program = Graph((*inputs.values(), *used.values()), nodes, tuple(outputs.values()))
    shared, every_state = (
        (*traceable.shared, *states, *declared.states),
        (*traceable.states, *declared.states.values()),
    )
    span = traceable.span or range(len(traceable.layers))
    return ModelGraph(traceable.name, program, inputs, used, outputs, span, shared, every_state), sizes


def _floats_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@contextmanager
def _layers_replaced(layers: Sequence[nn.Module], calls: LayerCalls) -> Iterator[None]:
    indices: dict[nn.Module, list[int]] = {}
    for index, layer in enumerate(layers):
        indices.setdefault(layer, []).append(index)
    with ExitStack() as changes:
        for layer, numbers in indices.items():
            changes.enter_context(replaced(layer, CALL, calls.stand_in(layer, numbers)))
        yield
