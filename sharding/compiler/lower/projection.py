"""Lowers the matmuls that `merging.py` has put together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sharding.compiler.kernels.formula import COSTLY, Formula, Place, Reader
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.gpu.projection import Activation, Projection, most_side_by_side, storage_of
from sharding.compiler.lower import float_functions
from sharding.compiler.lower.function import Function, Lowered, element_of
from sharding.compiler.mlir import Register, Tensor
from sharding.ir.graph import Node, Value

ACTIVATIONS = {
    it.name: it
    for it in (
        Activation("silu", lambda x: x * float_functions.sigmoid(x)),
        Activation("gelu", partial(float_functions.gelu, approximate="none")),
        Activation("gelu_tanh", partial(float_functions.gelu, approximate="tanh")),
    )
}


def project(function: Function, node: Node) -> Sequence[Lowered]:
    """One launch for each set of weights that are stored alike."""
    code, kernels, given = function.code, function.kernels, node.arguments
    assert isinstance(kernels, GpuKernels)
    weights = list(map(function.weight, given["weights"]))
    biases = [bias and function.tensor(bias) for bias in given["biases"]]
    x, narrow, chosen = given["x"], given["narrow_x"], given["chosen"]
    # The products of 16-bit floats are exact in float32, so they need not be widened first.
    if narrow and all(
        not it.quantization and it.parts["values"].element == element_of(narrow.dtype) for it in weights
    ):
        x = narrow

    def as_rows(value: Value) -> Tensor:
        tensor = function.tensor(value)
        return code.reshape(tensor, (code.product(tensor.shape[:-1]), tensor.shape[-1]))

    common = Projection(
        as_rows(x),
        (),
        element_of(node.results[0].dtype),
        residual=given["residual"] and as_rows(given["residual"]),
        chosen=chosen and code.reshape(function.tensor(chosen), [code.product(function.shape(chosen))]),
        shared_by=chosen.shape[-1] // x.shape[-2] if chosen else 1,
    )
    alike = defaultdict(list)
    for number, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        alike[storage_of(weight, bias)].append(number)
    activation, results = ACTIVATIONS.get(given["activation"]), dict[int, Tensor]()
    launches = []
    for numbers in alike.values():
        most = 2 if activation else most_side_by_side(weights[numbers[0]], biases[numbers[0]])
        launches += [numbers[start : start + most] for start in range(0, len(numbers), most)]
    for numbers in launches:
        projection = replace(
            common,
            weights=tuple(weights[it] for it in numbers),
            biases=tuple(biases[it] for it in numbers if biases[it]),
            activation=activation if len(alike) == 1 else None,
        )
        for number, result in zip(numbers, kernels.project(projection), strict=False):
            results[number] = code.reshape(result, function.shape(node.results[0 if activation else number]))
    if activation and len(alike) > 1:
        return [_gated(activation, Formula.of(results[0]), Formula.of(results[1]))]
    return [results[number] for number in range(len(node.results))]


def _gated(activation: Activation, gate: Formula, up: Formula) -> Formula:
    def compute(reader: Reader, place: Place) -> Register:
        return activation.compute(reader.read(gate, place)) * reader.read(up, place)

    return replace(gate, compute=compute, cost=COSTLY)
