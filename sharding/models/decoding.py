"""What decoders share: attention over the paged cache, and positions in a batch of right-padded rows."""

import torch
from torch import Tensor, nn

from sharding.models import ops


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
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: Tensor,
        start: Tensor,
        count: Tensor,
        page_table: Tensor,
    ) -> tuple[Tensor, Tensor]:
        cache = ops.write_cache(cache, keys, values, start, count, page_table)
        attended = ops.paged_attention(
            queries, cache, start, count, page_table, self.kv_head_of, self.scale, self.window, self.soft_cap
        )
        return attended.flatten(-2), cache


def positions_from(start: Tensor, length: int) -> Tensor:
    """[batch, length]: where in its row each token of the step is."""
    return start.unsqueeze(1) + torch.arange(length, dtype=torch.int32, device=start.device)


def last_position(hidden: Tensor, count: Tensor) -> Tensor:
    """[batch, hidden]: each row's last real token. Unlike a gather, a mask needs no 64-bit index."""
    ordinals = torch.arange(1, hidden.shape[1] + 1, dtype=torch.int32, device=count.device)
    return torch.where((ordinals == count.unsqueeze(1)).unsqueeze(-1), hidden, 0.0).sum(1)
