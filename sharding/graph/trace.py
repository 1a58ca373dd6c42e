"""From a single-device torch module to a program, with no weights read and no data computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from sharding.config.types import InputSpec
from sharding.errors import ShardcError
from sharding.graph.layers import LayerCalls
from sharding.graph.model_code import blaming_the_model
from sharding.graph.program import Program, Value, needed_for
from sharding.graph.recorder import Recorder
from sharding.graph.sites import refusal
from sharding.graph.sizes import DYNAMIC_HINT, Point, Sizes, describe
from sharding.graph.state import weights_replaced


@dataclass(frozen=True)
class Subject:
    """A model, and how to call it."""

    module: nn.Module
    layers: Sequence[nn.Module]
    inputs: tuple[InputSpec, ...]
    limits: Mapping[str, int]  # of every name in the inputs' shapes
    call: Callable[[dict[str, Tensor]], dict[str, Tensor]]  # from inputs to outputs, by name
    shared: tuple[str, ...] = ()  # the inputs that the host gives to any stage that wants them
    caches: tuple[str, ...] = ()  # the shared inputs that stay on a device, in the dtype of the activations


@dataclass(frozen=True)
class Trace:
    program: Program
    inputs: Mapping[str, Value]
    weights: Mapping[str, Value]  # those that are read, by their names in the state dict
    outputs: Mapping[str, Value]
    layers: int
    shared: tuple[str, ...]


def trace(subject: Subject, dtype: str) -> Trace:
    """Trace with float weights and inputs in `dtype`, for every size up to the limits."""
    result, sizes = _trace(subject, getattr(torch, dtype))
    sizes.check_assumptions()
    for branch in sizes.branches.values():
        try:
            other, _ = _trace(subject, getattr(torch, dtype), branch.otherwise_at)
        except ShardcError:
            other = None
        if other is None or other.program.digest != result.program.digest:
            cause = f"it tests {branch.condition}, and does something else at {describe(branch.otherwise_at)}"
            raise refusal(cause, branch.site, DYNAMIC_HINT)
    return result


def _trace(subject: Subject, dtype: torch.dtype, branch_at: Point | None = None) -> tuple[Trace, Sizes]:
    sizes = Sizes(subject.limits, branch_at)
    fakes = FakeTensorMode(shape_env=sizes.environment, allow_non_fake_inputs=True, static_shapes=True)
    recorder = Recorder(sizes)
    scope = recorder.scope

    def declare(_: list[str], weight: Tensor) -> Tensor:
        blank = torch.empty(
            weight.shape, dtype=dtype if weight.is_floating_point() else weight.dtype, device="meta"
        )
        tensor = FakeTensor(fakes, blank, torch.device("cpu"))
        scope.bind(tensor, recorder.value_like(blank), is_state=True)
        return tensor

    with torch.inference_mode(), enable_python_dispatcher(), ExitStack() as changes:
        weights = changes.enter_context(weights_replaced(subject.module, declare))
        changes.enter_context(_layers_replaced(subject.layers, LayerCalls(recorder)))
        changes.enter_context(sizes.watching_branches())
        # Libraries skip their data-dependent shortcuts under these flags, as they do for torch.export.
        changes.enter_context(
            patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True)
        )
        with fakes:
            given = {
                spec.name: torch.empty(
                    list(map(sizes.symbolic, spec.shape)),
                    dtype=dtype if spec.name in subject.caches else getattr(torch, spec.dtype),
                )
                for spec in subject.inputs
            }
        inputs = {name: recorder.value_like(tensor) for name, tensor in given.items()}
        for name, tensor in given.items():
            scope.bind(tensor, inputs[name])
        with blaming_the_model(), fakes, recorder:
            results = subject.call({name: _floats_as(tensor, dtype) for name, tensor in given.items()})
            outputs = {name: scope.read(tensor) for name, tensor in results.items()}
    nodes = needed_for(outputs.values(), scope.nodes)
    read = {*outputs.values(), *(operand for node in nodes for operand in node.operands)}
    used = {name: value for name, tensor in weights.items() if (value := scope.read(tensor)) in read}
    program = Program((*inputs.values(), *used.values()), nodes, tuple(outputs.values()))
    return Trace(program, inputs, used, outputs, len(subject.layers), subject.shared), sizes


def _floats_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@contextmanager
def _layers_replaced(layers: Sequence[nn.Module], calls: LayerCalls) -> Iterator[None]:
    indices: dict[nn.Module, list[int]] = {}
    for index, layer in enumerate(layers):
        indices.setdefault(layer, []).append(index)
    try:
        for layer, places in indices.items():
            vars(layer)["_call_impl"] = calls.stand_in(layer, places)
        yield
    finally:
        for layer in indices:
            vars(layer).pop("_call_impl", None)
