"""The operators of layers with `per_row` state."""

import torch
from torch import Tensor

from sharding.trace.ops.registry import like_first, operation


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


@operation(lambda x, weight, tail, count: (like_first(x), like_first(tail)))
def causal_convolution(x: Tensor, weight: Tensor, tail: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel of x [batch, length, channels] by its row of weight [channels, taps], and the next tail.

    tail [batch, taps - 1, channels] is what came before x. The next one ends at a row's last real token.
    """
    joined, taps = torch.cat([tail, x], 1), weight.shape[1]
    result = (joined.float().unfold(1, taps, 1) * weight.float()).sum(-1)
    tails = [joined[row, tokens : tokens + taps - 1] for row, tokens in enumerate(count.tolist())]
    return result.to(x.dtype), torch.stack(tails)


@operation(lambda values, *others: (like_first(values), like_first(others[-2])))
def scan(
    values: Tensor,
    queries: Tensor,
    keys: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    memory: Tensor,
    count: Tensor,
) -> tuple[Tensor, Tensor]:
    """A linear recurrence in float32: what each query reads, and the memory after a row's last real token.

    Each token multiplies the memory by its decay, and adds its value times its key. With `beta`, the value is
    first less what the key reads, and then times beta: the delta rule. Results past `count` are zero.

    values: [batch, length, heads, V]; queries, keys, decay: [batch, length, heads or 1, K], of which decay
    may have 1 for K; beta: [batch, length, heads]; memory: [batch, 1, heads, V, K].
    """
    result, memory = torch.zeros_like(values, memory_format=torch.contiguous_format), memory.clone()
    for row, tokens in enumerate(count.tolist()):
        held = memory[row, 0]
        for at in range(tokens):
            key, value = keys[row, at, :, None], values[row, at]
            held *= decay[row, at, :, None]
            if beta is not None:
                value = (value - (held * key).sum(-1)) * beta[row, at, :, None]
            held += value[..., None] * key
            result[row, at] = (held * queries[row, at, :, None]).sum(-1)
    return result, memory
