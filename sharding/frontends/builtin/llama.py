"""Llama, and the families that differ from it by settings: Mistral, Mixtral, Qwen, Gemma and Phi-3."""

import torch
from torch import Tensor, nn

from sharding.frontends.builtin.attention import CachedAttention
from sharding.frontends.builtin.experts import Mixture
from sharding.frontends.builtin.layers import ACTIVATIONS, Embedding, Linear, RmsNorm, split_heads
from sharding.frontends.builtin.llama_settings import LlamaSettings
from sharding.frontends.builtin.rotary import Rotary, rotate
from sharding.frontends.decoders import wanted_rows
from sharding.ir.batch import Batch, Rows


def _norm(settings: LlamaSettings, width: int) -> RmsNorm:
    return RmsNorm(width, settings.rms_norm_eps, add_one=settings.gemma)


class Attention(nn.Module):
    def __init__(self, settings: LlamaSettings, window: int) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        self.unrotated = settings.head_dim - settings.rope_parameters.width(settings.head_dim)
        self.fused = settings.fused
        self.qk_norm = settings.qk_norm
        self.pairs_are_neighbours = settings.mistral_layout
        queries, keys = settings.heads * self.head_dim, settings.kv_heads * self.head_dim
        self.sections = (queries, keys, keys)
        if self.fused:
            self.qkv_proj = Linear(settings.hidden, sum(self.sections), settings.attention_bias)
        else:
            self.q_proj = Linear(settings.hidden, queries, settings.attention_bias)
            self.k_proj = Linear(settings.hidden, keys, settings.attention_bias)
            self.v_proj = Linear(settings.hidden, keys, settings.attention_bias)
        self.o_proj = Linear(queries, settings.hidden, settings.attention_output_bias)
        if self.qk_norm:
            self.q_norm = _norm(settings, self.head_dim)
            self.k_norm = _norm(settings, self.head_dim)
        scale = settings.query_pre_attn_scalar**-0.5
        self.attend = CachedAttention(
            settings.heads, settings.kv_heads, scale, window, settings.attn_logit_softcapping
        )

    def forward(
        self, x: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, rows: Rows[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if self.fused:
            projected = self.qkv_proj(x).split(self.sections, -1)
        else:
            projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        queries, keys, values = (split_heads(part, self.head_dim) for part in projected)
        if self.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.pairs_are_neighbours:
            queries, keys = (torch.cat([it[..., ::2], it[..., 1::2]], -1) for it in (queries, keys))
        queries, keys = rotate(queries, cos, sin, self.unrotated), rotate(keys, cos, sin, self.unrotated)
        attended, cache = self.attend(queries, keys, values, cache, rows)
        return self.o_proj(attended), cache


class Mlp(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__()
        self.activation = settings.activation
        self.fused = settings.fused
        if self.fused:
            self.gate_up_proj = Linear(settings.hidden, 2 * settings.intermediate, settings.mlp_bias)
        else:
            self.gate_proj = Linear(settings.hidden, settings.intermediate, settings.mlp_bias)
            self.up_proj = Linear(settings.hidden, settings.intermediate, settings.mlp_bias)
        self.down_proj = Linear(settings.intermediate, settings.hidden, settings.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1) if self.fused else (self.gate_proj(x), self.up_proj(x))
        result: Tensor = self.down_proj(ACTIVATIONS[self.activation](gate) * up)
        return result


class Layer(nn.Module):
    def __init__(self, settings: LlamaSettings, index: int) -> None:
        super().__init__()
        self.gemma = settings.gemma
        self.self_attn = Attention(settings, settings.window_of(index))
        experts = settings.experts_of(index)
        self.mlp = Mixture(experts, settings.hidden) if experts else Mlp(settings)
        self.input_layernorm = _norm(settings, settings.hidden)
        self.post_attention_layernorm = _norm(settings, settings.hidden)
        if self.gemma:
            self.pre_feedforward_layernorm = _norm(settings, settings.hidden)
            self.post_feedforward_layernorm = _norm(settings, settings.hidden)

    def forward(
        self, hidden: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, rows: Rows[Tensor]
    ) -> tuple[Tensor, Tensor]:
        attended, cache = self.self_attn(self.input_layernorm(hidden), cache, cos, sin, rows)
        if self.gemma:
            hidden = hidden + self.post_attention_layernorm(attended)
            update = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(hidden)))
        else:
            hidden = hidden + attended
            update = self.mlp(self.post_attention_layernorm(hidden))
        return hidden + update, cache


class Body(nn.Module):
    """The weights that checkpoints keep under `model`."""

    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__()
        self.embed_tokens = Embedding(settings.vocab, settings.hidden)
        self.layers = nn.ModuleList(Layer(settings, index) for index in range(settings.layers))
        self.norm = _norm(settings, settings.hidden)


class Model(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__()
        self.settings = settings
        self.model = Body(settings)
        self.lm_head = Linear(settings.hidden, settings.vocab)
        self.rotary = Rotary(settings.rope_parameters, settings.head_dim)
        local = settings.local_rope_parameters
        self.local_rotary = Rotary(local, settings.head_dim) if local else None

    def forward(self, batch: Batch[Tensor], caches: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden = self.model.embed_tokens(batch.tokens[None])
        if self.settings.gemma:
            hidden = hidden * self.settings.hidden**0.5
        angles = self.rotary(batch.positions, batch.total)
        local_angles = self.local_rotary(batch.positions, batch.total) if self.local_rotary else angles
        written = []
        for index, (layer, cache) in enumerate(zip(self.model.layers, caches, strict=True)):
            windowed = bool(self.settings.window_of(index))
            cos, sin = local_angles if windowed else angles
            hidden, cache = layer(hidden, cache, cos, sin, batch.rows(windowed=windowed))
            written.append(cache)
        logits = self.lm_head(self.model.norm(wanted_rows(hidden, batch))).float()
        if cap := self.settings.final_logit_softcapping:
            logits = torch.tanh(logits / cap) * cap
        return logits, written
