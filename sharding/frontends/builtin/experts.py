"""A mixture of experts, in place of a layer's MLP."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.frontends.builtin.layers import Linear, parameter
from sharding.frontends.builtin.llama_settings import Experts
from sharding.trace import ops


class Stack(nn.Module):
    """One projection of every expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(experts, outputs, inputs)


class StackedExperts(nn.Module):
    def __init__(self, experts: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Stack(experts, hidden, width)
        self.up_proj = Stack(experts, hidden, width)
        self.down_proj = Stack(experts, width, hidden)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        gate, up = (
            ops.linear_by_expert(x[..., None, :], chosen, it.weight) for it in (self.gate_proj, self.up_proj)
        )
        each = ops.linear_by_expert(functional.silu(gate) * up, chosen, self.down_proj.weight)
        return (each.float() * shares[..., None]).sum(-2).to(x.dtype)


class Mixture(nn.Module):
    def __init__(self, settings: Experts, hidden: int) -> None:
        super().__init__()
        self.choices = settings.num_experts_per_tok
        self.normalize = settings.norm_topk_prob
        self.gate = Linear(hidden, settings.num_experts)
        self.experts = StackedExperts(settings.num_experts, hidden, settings.moe_intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        scores = functional.linear(x.float(), self.gate.weight.float())
        shares, chosen = scores.softmax(-1).topk(self.choices, dim=-1)
        if self.normalize:
            shares = shares / shares.sum(-1, keepdim=True)
        mixed: Tensor = self.experts(x, chosen.to(torch.int32), shares)
        return mixed
