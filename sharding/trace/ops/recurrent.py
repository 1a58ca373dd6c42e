"""The operators of layers with `per_row` state."""

import torch
from torch import Tensor

from sharding.trace.ops.registry import like_first, operation, real_tokens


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


@operation(lambda x, weight, tail, *_: (like_first(x), like_first(tail)))
def causal_convolution(
    x: Tensor, weight: Tensor, tail: Tensor, offsets: Tensor, count: Tensor
) -> tuple[Tensor, Tensor]:
    """Each channel of x [1, step, channels] by its row of weight [channels, taps], and the next tail.

    tail [batch, taps - 1, channels] is what came before each row. The next one ends at a row's last real
    token. Results for padding are zero.
    """
    result, next_tail, taps = x.new_zeros(x.shape), tail.clone(), weight.shape[1]
    for row, own in enumerate(real_tokens(offsets, count)):
        joined = torch.cat([tail[row], x[0, own]])
        result[0, own] = (joined.float().unfold(0, taps, 1) * weight.float()).sum(-1)
        next_tail[row] = joined[1 - taps :]
    return result, next_tail


@operation(lambda values, *others: (like_first(values), like_first(others[-3])))
def scan(
    values: Tensor,
    queries: Tensor,
    keys: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    memory: Tensor,
    offsets: Tensor,
    count: Tensor,
) -> tuple[Tensor, Tensor]:
    """A linear recurrence in float32: what each query reads, and the memory after a row's last real token.

    Each token multiplies the memory by its decay, and adds its value times its key. With `beta`, the value is
    first less what the key reads, and then times beta: the delta rule. Results for padding are zero.

    values: [1, step, heads, V]; queries, keys, decay: [1, step, heads or 1, K], of which decay may have 1
    for K; beta: [1, step, heads]; memory: [batch, 1, heads, V, K].
    """
    result, memory = torch.zeros_like(values, memory_format=torch.contiguous_format), memory.clone()
    for row, own in enumerate(real_tokens(offsets, count)):
        held = memory[row, 0]
        for at in range(own.start, own.stop):
            key, value = keys[0, at, :, None], values[0, at]
            held *= decay[0, at, :, None]
            if beta is not None:
                value = (value - (held * key).sum(-1)) * beta[0, at, :, None]
            held += value[..., None] * key
            result[0, at] = (held * queries[0, at, :, None]).sum(-1)
    return result, memory
