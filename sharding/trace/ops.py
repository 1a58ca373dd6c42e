"""The few operations that models need beyond torch's own.

A trace keeps each as one node, so it can be partitioned and compiled as a whole. The bodies here say what
each means, and are what runs in eager torch.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from sharding.ir.paging import PAGE_SIZE

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("shardc", "FRAGMENT")


def operation(result: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.shardc.<name>`; `result` makes an empty result from its arguments."""

    # torch.library.custom_op would import the whole of dynamo on the first call.
    def register(body: Function) -> Function:
        name = body.__name__
        _LIBRARY.define(name + torch.library.infer_schema(body, mutates_args=()))
        _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, result, "Meta")
        return cast(Function, getattr(torch.ops.shardc, name).default)

    return register


def like_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


@operation(lambda weight, rows: weight.new_empty((*rows.shape, weight.shape[1])))
def look_up(weight: Tensor, rows: Tensor) -> Tensor:
    """An embedding that gives zeros for rows it lacks, so that shards by row add up to the whole."""
    held = (rows >= 0) & (rows < len(weight))
    return torch.where(held[..., None], weight[rows.clamp(0, len(weight) - 1)], 0)


@operation(lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[0])))
def project(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., inputs] times the transpose of weight [outputs, inputs]."""
    return (x.float() @ weight.float().T).to(x.dtype)


@operation(lambda left, right: left.new_empty((*left.shape[:-1], right.shape[-1])))
def multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product over equal leading dimensions, which torch would merge into one."""
    return left @ right


@operation(like_first)
def write_cache(
    cache: Tensor, keys: Tensor, values: Tensor, start: Tensor, count: Tensor, page_table: Tensor
) -> Tensor:
    """The cache with the first `count[row]` keys and values of each row stored from `start[row]` on.

    cache: [pages, 2, kv_heads, PAGE_SIZE, head_dim]; keys, values: [batch, length, kv_heads, head_dim].
    """
    cache = cache.clone()
    for row, (first, tokens) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        positions = torch.arange(first, first + tokens)
        pages, slots = page_table[row, positions // PAGE_SIZE], positions % PAGE_SIZE
        cache[pages, 0, :, slots] = keys[row, :tokens]
        cache[pages, 1, :, slots] = values[row, :tokens]
    return cache


@operation(like_first)
def paged_attention(
    queries: Tensor,
    cache: Tensor,
    start: Tensor,
    count: Tensor,
    page_table: Tensor,
    kv_head_of: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
) -> Tensor:
    """Causal attention of queries [batch, length, heads, head_dim] over a cache that already holds them.

    Query head h reads the cache's head `kv_head_of[h]`. A `window` or `soft_cap` of 0 is none. Results past
    a row's `count` are zero.
    """
    result = torch.zeros_like(queries, memory_format=torch.contiguous_format)
    for row, (first, tokens) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        seen = torch.arange(first + tokens)
        held = cache[page_table[row, seen // PAGE_SIZE], :, :, seen % PAGE_SIZE]
        keys, values = held[:, :, kv_head_of].float().unbind(1)
        scores = torch.einsum("qhd,khd->hqk", queries[row, :tokens].float(), keys) * scale
        if soft_cap:
            scores = torch.tanh(scores / soft_cap) * soft_cap
        distance = seen[first:, None] - seen
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        shares = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        result[row, :tokens] = torch.einsum("hqk,khd->qhd", shares, values)
    return result


@operation(like_first)
def mix_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """For each token of x [batch, length, hidden], the sum of its chosen SwiGLU experts, times their shares.

    chosen (int32), shares: [batch, length, k]; gate, up: [experts, width, hidden]; down: [experts, hidden,
    width]. A choice of -1 adds nothing.
    """
    result = torch.zeros(x.shape, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, positions, choices = torch.where(chosen == expert)
        tokens = x[rows, positions]
        inner = functional.silu(functional.linear(tokens, gate[expert])) * functional.linear(
            tokens, up[expert]
        )
        weighted = functional.linear(inner, down[expert]).float() * shares[rows, positions, choices, None]
        result.index_put_((rows, positions), weighted.float(), accumulate=True)
    return result.to(x.dtype)


@operation(
    lambda state, slots, start: (like_first(state), state.new_empty((slots.shape[0], *state.shape[1:])))
)
def read_slots(state: Tensor, slots: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """The state as it is, and each row's slot of it: zeros for a row that starts anew.

    Write to the state that this returns, so that the write waits for the read.
    """
    return state.clone(), torch.where((start > 0).view(-1, *[1] * (state.dim() - 1)), state[slots], 0)


@operation(like_first)
def write_slots(state: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    """The state with `values[row]` in each row's slot."""
    return state.index_put((slots,), values.to(state.dtype))


STATE_WRITERS = frozenset({write_cache, write_slots})
