"""Stand-ins for the few functions that transformers' recurrent layers share, with their signatures."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from sharding.frontends.transformers.layers.step import current_step, state_for, unsupported
from sharding.trace.declared_state import Need
from sharding.trace.ops import causal_convolution, read_slots, scan, write_slots
from sharding.trace.torch_private import without_modes


def _carried(need: Need, run: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """`run` takes what each row left in its slot, the offsets and the counts.

    It gives its result, and what to leave in the slots.
    """
    batch = current_step.get().batch
    assert batch.slots is not None
    state, before = read_slots(state_for(need), batch.slots, batch.start)
    result, after = run(before, batch.offsets, batch.count)
    write_slots(state, batch.slots, after)
    return result


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    """[1, channels, step] in and out."""
    if dilation != 1:
        spaced = functional.pad(weight[..., None], (dilation - 1, 0))
        weight = spaced.flatten(1)[:, dilation - 1 :]
    x, (channels, taps) = hidden_states.transpose(1, 2).to(current_step.get().dtype), weight.shape
    need = Need("convolution", "per_row", (taps - 1, channels))
    result = _carried(need, partial(causal_convolution, x, weight)) if taps > 1 else x * weight[:, 0]
    result = result if bias is None else result + bias
    activated: Tensor = ACT2FN[activation](result) if activation else result
    return activated.to(hidden_states.dtype).transpose(1, 2)


def earlier_tokens(tokens: Tensor, count: int) -> tuple[Tensor, ...]:
    """For ids [1, step], those one token back, two back and so on. Before a row's first they are -1."""
    with without_modes():
        picks = torch.eye(count, count + 1).flip(0)
    x = (tokens + 1).float()[..., None].expand(-1, -1, count)  # exact, below 2 ** 24
    found = _carried(
        Need("tokens", "per_row", (count, count), "float32"), partial(causal_convolution, x, picks)
    )
    return (found.long() - 1).unbind(-1)


def remember(
    values: Tensor, queries: Tensor, keys: Tensor, decay: Tensor, beta: Tensor | None = None
) -> Tensor:
    """`scan`, with the layer's memory. Keys and queries may be shared by groups of heads."""
    heads, width = values.shape[2:]
    queries, keys, decay = (_for_each_head(it.float(), heads) for it in (queries, keys, decay))
    need = Need("memory", "per_row", (1, heads, width, keys.shape[-1]), "float32")
    return _carried(
        need, partial(scan, values.float(), queries, keys, decay, None if beta is None else beta.float())
    )


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    groups = x.shape[2]
    return (
        x if groups in (1, heads) else x[:, :, :, None].expand(-1, -1, -1, heads // groups, -1).flatten(2, 3)
    )


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    queries, keys = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        queries, keys = (it * ((it * it).sum(-1, keepdim=True) + 1e-6).rsqrt() for it in (queries, keys))
    decay = g.float().exp().reshape(*value.shape[:3], -1)  # of a head, or of each of its channels
    return remember(value, queries * query.shape[-1] ** -0.5, keys, decay, beta).to(query.dtype), None


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    z: Tensor | None = None,
    **_: object,
) -> Tensor:
    if z is not None:
        raise unsupported("its scan takes `z`, which is not implemented")
    x, steps = hidden_states.float(), _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    result = remember(x * steps[..., None], C, B, (steps * A.float()).exp()[..., None])
    return result if D is None else result + x * D.float()[:, None]


def _mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: object,
) -> Tensor:
    """Each channel is a head of width 1. Here tokens are the last dimension."""
    x, steps = hidden_states.mT.float(), _time_steps(dt.mT, delta_bias, delta_softplus)
    decay = (steps[..., None] * A.float()).exp()
    result = remember((x * steps)[..., None], C.mT[:, :, None], B.mT[:, :, None], decay).squeeze(-1)
    result = result if D is None else result + x * D.float()
    return (result if z is None else result * functional.silu(z.mT.float())).to(hidden_states.dtype).mT


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    steps = dt.float() if bias is None else dt.float() + bias.float()
    return functional.softplus(steps) if softplus else steps


STAND_INS: Mapping[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolve,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "chunk_kimi_delta_attention": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}
