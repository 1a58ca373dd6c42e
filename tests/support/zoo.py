"""Modules as users write them. Each is its own factory: `zoo.py:Skips`."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH = 24


class Residual(nn.Module):
    def __init__(self, inner=40):
        super().__init__()
        self.up = nn.Linear(WIDTH, inner)
        self.down = nn.Linear(inner, WIDTH)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))


class Plain(nn.Module):
    def __init__(self, config, layer=Residual):
        super().__init__()
        self.blocks = nn.ModuleList(layer() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Attending(nn.Module):
    """Takes tensors by position and by keyword, and returns two."""

    def __init__(self, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gain", torch.linspace(0.5, heads, WIDTH), persistent=False)

    def forward(self, x, memory, *, bias, scale=1.0):
        batch, length, _ = x.shape
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        shares = (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + bias).softmax(-1)
        update = self.out((shares @ v).transpose(1, 2).reshape(batch, length, WIDTH)) * self.gain * scale
        return x + update - memory * 0.25, memory + update


class Skips(nn.Module):
    """Layers that differ, a mask built with `fill_` and `expand`, a long residual, a tie and a buffer."""

    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(37, WIDTH)
        self.blocks = nn.ModuleList(Attending(heads) for heads in (3, 3, 6, 3))
        self.head = nn.Linear(WIDTH, 37, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(64.0 * WIDTH).view(64, WIDTH).sin(), persistent=False)

    def forward(self, ids, mask):
        batch, length = ids.shape
        first = self.embed(ids) + self.positions[:length]
        future = torch.empty(length, length).fill_(-1e9).triu_(1)
        bias = future[None, None].expand(batch, 1, length, length).clone()
        bias.masked_fill_(~mask[:, None, None, :], -1e9)
        x, memory = first, torch.zeros_like(first)
        for index, block in enumerate(self.blocks):
            x, memory = block(x, memory, bias=bias, scale=0.5 if index == 3 else 1.0)
        return {"logits": self.head(x + first), "pooled": memory.mean(1), "best": x.argmax(-1)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(WIDTH, WIDTH)

    def forward(self, a, b):
        return torch.tanh(self.left(a)) - b


class Repeats(Plain):
    """A later call gives one layer function the same value twice."""

    def __init__(self, config):
        super().__init__(config, Pair)

    def forward(self, x):
        x = self.blocks[0](x * 2, x + 1)
        for block in self.blocks[1:]:
            x = block(x, x.clone())
        return x


class Around(Plain):
    """What the layers are given is also handed on, or returned."""

    def forward(self, x):
        doubled = x * 2
        return super().forward(doubled) + x, doubled.flatten(1), x


class Beside(Plain):
    def forward(self, x):
        return super().forward(x) + x, x


class InPlace(Residual):
    def forward(self, x):
        half = x[..., : WIDTH // 2]
        x += self.down(functional.gelu(self.up(x)))
        half.mul_(0.5)
        x[:, 0] = x[:, -1] * 2
        x.transpose(1, 2)[:, 3].zero_()
        return x


class Mutating(Plain):
    def __init__(self, config):
        super().__init__(config, InPlace)

    def forward(self, x):
        x = x * 1
        corner = x[:, :, :4]
        for block in self.blocks:
            block(x)
        return x, corner.sum(-1)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 3, 32, batch_first=True)
        self.convolve = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.group_norm = nn.GroupNorm(4, WIDTH)
        self.matrix = nn.Parameter(torch.empty(WIDTH, WIDTH))

    def forward(self, x):
        x = self.encoder(x)
        x = x + self.group_norm(self.batch_norm(self.convolve(x.transpose(1, 2)))).transpose(1, 2)
        x = x + torch.einsum("btd,de->bte", x, self.matrix).cumsum(1) / x.shape[1]
        x = functional.scaled_dot_product_attention(x, x, x, is_causal=True) + functional.softplus(x)
        shifted = functional.pad(x, (0, 0, 1, 0))[:, :-1]
        return functional.normalize(
            torch.cat([x[..., 5:], shifted[..., :5].flip(-1)], -1), dim=-1
        ).log_softmax(-1)


class Library(nn.Module):
    """torch's own layers, in a Sequential."""

    def __init__(self, config):
        super().__init__()
        self.blocks = nn.Sequential(Mixed(), Mixed())

    def forward(self, x):
        return self.blocks(x)
