"""Matmuls of one input that a GPU does in one launch, together with what follows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sharding.compiler.kernels.gpu.cards import MOST_BUFFERS
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor


@dataclass(frozen=True)
class Activation:
    name: str  # as `triton_source/matmul.py` knows it
    compute: Callable[[Register], Register]


@dataclass(frozen=True)
class Projection:
    """A result for each weight; or with an activation, one: `activation(x @ gate.T) * (x @ up.T)`."""

    x: Tensor  # [rows, inputs], or a stack of such with a matrix of the weight for each
    weights: tuple[WeightParts, ...]  # they are stored alike
    element: str  # of the results
    biases: tuple[Tensor, ...] = ()  # for all weights or for none
    activation: Activation | None = None
    residual: Tensor | None = None  # it is added to the only result
    chosen: Tensor | None = None  # see `Kernels.linear_by_expert`
    shared_by: int = 1

    @property
    def label(self) -> str:
        return "experts" if self.chosen else "multiply" if len(self.x.shape) == 3 else "linear"

    @property
    def rows(self) -> Size:
        return self.chosen.shape[0] if self.chosen else self.x.shape[-2]

    @property
    def widths(self) -> list[Size]:
        """Of the results."""
        return [weight.outputs for weight in self.weights[: 1 if self.activation else None]]

    def results(self) -> list[Tensor]:
        return [
            self.x.code.fresh_tensor((*self.x.shape[:-2], self.rows, it), self.element) for it in self.widths
        ]


def most_side_by_side(weight: WeightParts, bias: Tensor | None) -> int:
    """Of such weights in one launch, each with its result. It also takes x, and two buffers for split-K."""
    return (MOST_BUFFERS - 3) // (len(weight.parts) + bool(bias) + 1)


def storage_of(weight: WeightParts, bias: Tensor | None) -> Sequence[object]:
    """It is equal for weights that one kernel can read."""
    parts = tuple((role, part.element) for role, part in weight.parts.items())
    return weight.quantization, weight.transposed, weight.window, parts, bias and bias.element
