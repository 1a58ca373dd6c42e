"""Rotary position embeddings."""

import math

import torch
from torch import Tensor, nn

from sharding.frontends.builtin.rotary_settings import Rope


class Rotary(nn.Module):
    """Positions [step] to their angles' float32 cosines and sines [1, step, 1, pairs]."""

    frequencies: Tensor
    long_frequencies: Tensor

    def __init__(self, rope: Rope, head_dim: int) -> None:
        super().__init__()
        self.gain = rope.attention_factor
        self.long_past = rope.original_max_position_embeddings if rope.long_factor else None
        width = rope.width(head_dim)
        # In float32 on purpose: the models were trained with these roundings, which long contexts magnify.
        periods = rope.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
        self.register_buffer("frequencies", _scaled_frequencies(rope, periods), persistent=False)
        if rope.long_factor:
            long_frequencies = 1 / (periods * periods.new_tensor(rope.long_factor))
            self.register_buffer("long_frequencies", long_frequencies, persistent=False)

    def forward(self, positions: Tensor, total: Tensor | None) -> tuple[Tensor, Tensor]:
        frequencies = self.frequencies
        if self.long_past:
            assert total is not None, "longrope needs each row's total length"
            is_long = (total > self.long_past)[None, :, None, None]
            frequencies = torch.where(is_long, self.long_frequencies, frequencies)
        angles = positions.float()[None, :, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, unrotated: int) -> Tensor:
    """Turn the pairs of x [1, step, heads, head_dim]; the last `unrotated` dimensions pass through."""
    pairs = cos.shape[-1]
    first, second, *rest = torch.split(x.float(), [pairs, pairs, *([unrotated] if unrotated else [])], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, *rest], -1).to(x.dtype)


def _scaled_frequencies(rope: Rope, periods: Tensor) -> Tensor:
    if rope.short_factor:
        return 1 / (periods * periods.new_tensor(rope.short_factor))
    frequencies = 1 / periods
    if rope.rope_type == "default":
        return frequencies
    slowed = frequencies / rope.factor
    if rope.rope_type == "linear":
        return slowed
    kept = _llama3_share(rope, frequencies) if rope.rope_type == "llama3" else _yarn_share(rope, len(periods))
    return slowed * (1 - kept) + frequencies * kept


def _llama3_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """How much of its speed each pair keeps: all if it turned often within the trained context."""
    low, high, trained = rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings
    turns = frequencies * (trained / math.tau)
    return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)


def _yarn_share(rope: Rope, pairs: int) -> Tensor:
    """Like Llama 3's, but the ramp is linear in the pair's index, not in its turns."""
    fast, slow, trained = rope.beta_fast, rope.beta_slow, rope.original_max_position_embeddings
    first, last = (pairs * math.log(trained / (turns * math.tau), rope.rope_theta) for turns in (fast, slow))
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    indices = torch.arange(pairs, dtype=torch.float32, device="cpu")
    return 1 - ((indices - first) / (last - first or 0.001)).clamp(0, 1)
