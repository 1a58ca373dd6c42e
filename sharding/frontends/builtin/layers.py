"""The pieces that models are made of. Their weights are shapes only, so building one is quick."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, head_dim))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rows, width)

    def forward(self, indices: Tensor) -> Tensor:
        return functional.embedding(indices, self.weight)


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, add_one: bool) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.eps = eps
        self.add_one = add_one

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        gain = self.weight.float() + 1 if self.add_one else self.weight.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps) * gain).to(x.dtype)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.bias = parameter(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.float(), self.bias.float()
        return functional.layer_norm(x.float(), weight.shape, weight, bias, self.eps).to(x.dtype)
