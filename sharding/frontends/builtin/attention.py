"""The decoders' attention, over the paged cache."""

import torch
from torch import Tensor, nn

from sharding.ir.batch import Rows
from sharding.trace import ops


class CachedAttention(nn.Module):
    """Stores a step's keys and values, then attends over all that the cache holds."""

    kv_head_of: Tensor

    def __init__(
        self, heads: int, kv_heads: int, scale: float, window: int = 0, soft_cap: float = 0.0
    ) -> None:
        super().__init__()
        self.scale = scale
        self.window = window
        self.soft_cap = soft_cap
        kv_head_of = torch.arange(heads, dtype=torch.int32, device="cpu") // (heads // kv_heads)
        self.register_buffer("kv_head_of", kv_head_of, persistent=False)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: Tensor, rows: Rows[Tensor]
    ) -> tuple[Tensor, Tensor]:
        cache = ops.write_cache(cache, keys, values, *rows)
        attended = ops.paged_attention(
            queries,
            cache,
            *rows,
            self.kv_head_of,
            self.scale,
            self.window,
            0,
            self.soft_cap,
            0,
            values.shape[-1],
            *[None] * 4,
        )
        return attended.flatten(-2), cache
