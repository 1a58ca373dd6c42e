"""GPT-2: learned positions, and weights that are stored transposed."""

from torch import Tensor, nn
from torch.nn import functional

from sharding.frontends.builtin.attention import CachedAttention
from sharding.frontends.builtin.gpt2_settings import Gpt2Settings
from sharding.frontends.builtin.layers import (
    ACTIVATIONS,
    Embedding,
    LayerNorm,
    Linear,
    parameter,
    split_heads,
)
from sharding.frontends.decoders import wanted_rows
from sharding.ir.batch import Batch, Rows


class TransposedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(inputs, outputs)
        self.bias = parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.t(), self.bias)


class Attention(nn.Module):
    def __init__(self, settings: Gpt2Settings, scale: float) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        self.c_attn = TransposedLinear(settings.hidden, 3 * settings.hidden)
        self.c_proj = TransposedLinear(settings.hidden, settings.hidden)
        self.attend = CachedAttention(settings.heads, settings.heads, scale)

    def forward(self, x: Tensor, cache: Tensor, rows: Rows[Tensor]) -> tuple[Tensor, Tensor]:
        queries, keys, values = (split_heads(part, self.head_dim) for part in self.c_attn(x).chunk(3, -1))
        attended, cache = self.attend(queries, keys, values, cache, rows)
        return self.c_proj(attended), cache


class Mlp(nn.Module):
    def __init__(self, settings: Gpt2Settings) -> None:
        super().__init__()
        self.activation = settings.activation
        self.c_fc = TransposedLinear(settings.hidden, settings.intermediate)
        self.c_proj = TransposedLinear(settings.intermediate, settings.hidden)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.c_proj(ACTIVATIONS[self.activation](self.c_fc(x)))
        return result


class Layer(nn.Module):
    def __init__(self, settings: Gpt2Settings, index: int) -> None:
        super().__init__()
        self.ln_1 = LayerNorm(settings.hidden, settings.layer_norm_epsilon)
        self.attn = Attention(settings, settings.attention_scale(index))
        self.ln_2 = LayerNorm(settings.hidden, settings.layer_norm_epsilon)
        self.mlp = Mlp(settings)

    def forward(self, hidden: Tensor, cache: Tensor, rows: Rows[Tensor]) -> tuple[Tensor, Tensor]:
        attended, cache = self.attn(self.ln_1(hidden), cache, rows)
        hidden = hidden + attended
        return hidden + self.mlp(self.ln_2(hidden)), cache


class Body(nn.Module):
    """The weights that checkpoints keep under `transformer`."""

    def __init__(self, settings: Gpt2Settings) -> None:
        super().__init__()
        self.wte = Embedding(settings.vocab, settings.hidden)
        self.wpe = Embedding(settings.max_context, settings.hidden)
        self.h = nn.ModuleList(Layer(settings, index) for index in range(settings.layers))
        self.ln_f = LayerNorm(settings.hidden, settings.layer_norm_epsilon)


class Model(nn.Module):
    def __init__(self, settings: Gpt2Settings) -> None:
        super().__init__()
        self.transformer = Body(settings)
        self.lm_head = Linear(settings.hidden, settings.vocab)

    def forward(self, batch: Batch[Tensor], caches: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden = self.transformer.wte(batch.tokens[None]) + self.transformer.wpe(batch.positions[None])
        written = []
        for layer, cache in zip(self.transformer.h, caches, strict=True):
            hidden, cache = layer(hidden, cache, batch.rows())
            written.append(cache)
        return self.lm_head(self.transformer.ln_f(wanted_rows(hidden, batch))).float(), written
