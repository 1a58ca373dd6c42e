"""What is particular to single types, each with its reason. A growing table means a missing general rule.

Each class is mixed into transformers' class of the name that `QUIRKS` gives.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.frontends.transformers.layers import experts, sparse_quirks
from sharding.frontends.transformers.layers.attention import ByDistance, Mask, attend
from sharding.frontends.transformers.layers.quirk import Quirk, split_heads
from sharding.frontends.transformers.layers.recurrent import convolve, remember
from sharding.trace.ops.attention import FLAT_ENDS


class ComplexRotary(Quirk):
    """It rotates with complex numbers."""

    def forward(self: Any, x: Tensor, position_ids: Tensor) -> Tensor:
        angles = position_ids[..., None].float() * self.inv_freq
        turned: Tensor = torch.cat([angles.cos(), angles.sin()], -1) * self.attention_scaling
        return turned


def rotate_pairs(heads_at: int, queries: Tensor, keys: Tensor, turned: Tensor) -> list[Tensor]:
    """The pairs come out in another order, which changes no product of a query and a key."""
    cos, sin = turned.unsqueeze(heads_at).chunk(2, -1)
    pairs = ((it.float()[..., ::2], it.float()[..., 1::2]) for it in (queries, keys))
    return [torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(queries.dtype) for a, b in pairs]


class Llama4Attention(Quirk):
    """It counts positions for its temperature from the cache's length, one for all rows."""

    def adapt(self: Any, config: Any) -> None:
        self.is_tempered, self.attn_temperature_tuning = (
            self.attn_temperature_tuning and not self.use_rope,
            False,
        )

    def scale_queries(self: Any, queries: Tensor, positions: Tensor) -> Tensor:
        if not self.is_tempered:
            return queries
        gain: Tensor = torch.log1p(((positions.float() + 1) / self.floor_scale).floor()) * self.attn_scale + 1
        return (queries * gain[:, :, None, None]).to(queries.dtype)


class Llama4Mixture(Quirk):
    """It runs every expert on every token, and scales their inputs."""

    def adapt(self: Any, config: Any) -> None:
        self.experts.is_transposed = True

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        _, scores = self.router(x)
        best, numbers = scores.topk(self.top_k)
        chosen, scaled = numbers.to(torch.int32), x[:, None] * best.float().sigmoid().to(x.dtype)[..., None]
        gate, up = experts.linear(self.experts, "gate_up_proj", scaled, chosen).chunk(2, -1)
        each = experts.linear(self.experts, "down_proj", up * self.experts.act_fn(gate), chosen)
        return self.shared_expert(x) + each.sum(1), scores


class FalconModel(Quirk):
    """It folds ALiBi into the mask."""

    def adapt(self: Any, config: Any) -> None:
        self.use_alibi = False


class FalconAttention(Quirk):
    def key_bias(self: Any, positions: Tensor) -> Tensor | None:
        if not self.config.alibi:
            return None
        # The model's own product is in bfloat16, and it was trained with that rounding.
        slopes = self.constant(
            lambda: self.beside("build_alibi_tensor")(torch.ones(1, 2).long(), self.num_heads, torch.float32)[
                :, 0, 1:
            ]
        )
        bias: Tensor = (slopes * positions.float().bfloat16().float()).bfloat16().float() / math.sqrt(
            self.head_dim
        )
        return bias


class BloomAttention(Quirk):
    """It attends without the interface, as MPT, XGLM, GPT-Neo and the first GPT do."""

    def key_bias(self: Any, positions: Tensor) -> Tensor:
        bias: Tensor = (
            self.constant(lambda: self.beside("_get_alibi_slopes")(self.num_heads, "cpu")[:, None])
            * positions.float()
        )
        return bias

    def forward(
        self: Any, hidden_states: Tensor, residual: Tensor, attention_mask: Mask, **_: object
    ) -> tuple[Tensor, None]:
        query, key, value = self._reshape(self.query_key_value(hidden_states))
        mixed = attend(self, query, key, value, attention_mask)[0]
        if self.pretraining_tp > 1 and self.slow_but_exact:  # which leaves the bias out
            return residual + functional.linear(mixed.flatten(2), self.dense.weight), None
        return residual + self.dense(mixed.flatten(2)), None


class MptAttention(Quirk):
    def key_bias(self: Any, positions: Tensor) -> Tensor:
        bias: Tensor = (
            self.constant(lambda: -self.beside("build_mpt_alibi_tensor")(self.n_heads, 2)[:, 0, :1])
            * positions.float()
        )
        return bias

    def forward(self: Any, hidden_states: Tensor, attention_mask: Mask, **_: object) -> tuple[Tensor, None]:
        fused = self.Wqkv(hidden_states)
        fused = fused.clamp(-self.clip_qkv, self.clip_qkv) if self.clip_qkv else fused
        query, key, value = (split_heads(it, self.head_dim) for it in fused.chunk(3, -1))
        return self.out_proj(
            attend(self, query, key, value, attention_mask, scaling=self.softmax_scale)[0].flatten(2)
        ), None


class XglmAttention(Quirk):
    def forward(self: Any, hidden_states: Tensor, attention_mask: Mask, **_: object) -> tuple[Tensor, None]:
        query, key, value = (
            split_heads(it(hidden_states), self.head_dim) for it in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.out_proj(
            attend(self, query, key, value, attention_mask, scaling=self.scaling)[0].flatten(2)
        ), None


class XglmPositions(Quirk):
    """It makes a longer table for a longer text."""

    def forward(self: Any, position_ids: Tensor, *_: object) -> Tensor:
        return functional.embedding(position_ids + self.offset, self.weights)


class GptNeoAttention(Quirk):
    def adapt(self: Any, config: Any) -> None:
        self.mask = Mask(config.window_size if self.attention_type == "local" else 0)
        del self.bias

    def _attn(self: Any, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, None]:
        return attend(self, query, key, value, self.mask, scaling=1.0)[0].transpose(1, 2), None


class OpenAiAttention(Quirk):
    def _attn(self: Any, query: Tensor, key: Tensor, value: Tensor, *_: object) -> list[Tensor]:
        return [
            attend(self, query, key.mT, value, Mask(), scaling=None if self.scale else 1.0)[0].transpose(1, 2)
        ]


class RecurrentGemmaBlock(Quirk):
    """It keeps its state in attributes."""

    def forward(
        self: Any, input_states: Tensor, position_ids: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        x = convolve(self.linear_x(input_states).mT, self.conv_1d.weight.squeeze(1), self.conv_1d.bias).mT
        return self.linear_out(self.rg_lru(x, position_ids) * self.act_fn(self.linear_y(input_states))), None


class RecurrentGemmaUnit(Quirk):
    def _rnn_scan(self, hidden_states: Tensor, recurrent_gate: Tensor, **_: object) -> tuple[Tensor, None]:
        one = hidden_states.new_ones((*hidden_states.shape[:2], 1, 1))
        result = remember(hidden_states[..., None], one, one, recurrent_gate[..., None])
        return result.squeeze(-1).to(hidden_states.dtype), None


class LightningAttention(Quirk):
    """MiniMax's linear attention loops over blocks in its own `forward`."""

    def forward(self: Any, hidden_states: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
        fused = self.act_fn(self.qkv_proj(hidden_states)).unflatten(-1, (self.num_attention_heads, -1))
        queries, keys, values = fused.chunk(3, -1)
        decay = (-self.slope_rate.float()).exp()[:, 0].expand(*fused.shape[:-1], 1)
        mixed = self.norm(remember(values, queries, keys, decay).flatten(2).to(hidden_states.dtype))
        return self.out_proj(self.output_gate(hidden_states).sigmoid() * mixed), None


class T5Attention(Quirk, nn.Module):
    """It makes a bias for every pair of a query and a key, counted from the cache's length."""

    def forward(self: Any, *arguments: Any, position_bias: ByDistance | None, **named: Any) -> Any:
        return super().forward(*arguments, position_bias=position_bias or self._by_distance(), **named)

    def _by_distance(self: Any) -> ByDistance:
        if not self.has_relative_attention_bias:
            return ByDistance(None)
        far = self.relative_attention_max_distance
        settings = (not self.is_decoder, self.relative_attention_num_buckets, far)
        buckets = self.constant(
            lambda: self._relative_position_bucket(
                torch.arange(-far - FLAT_ENDS, far + FLAT_ENDS + 1), *settings
            )
        )
        return ByDistance(self.relative_attention_bias(buckets).float().T.contiguous())


class Deepstack(Quirk):
    """It picks an image's tokens with a mask. Here, the features of all others are zeros."""

    def _deepstack_process(self, hidden_states: Tensor, _: None, features: Tensor) -> Tensor:
        return hidden_states + features.to(hidden_states.dtype)


QUIRKS: Mapping[str, type[Quirk]] = {
    "t5.T5Attention": T5Attention,
    "mt5.MT5Attention": T5Attention,
    "qwen3_vl.Qwen3VLTextModel": Deepstack,
    "qwen3_vl_moe.Qwen3VLMoeTextModel": Deepstack,
    "deepseek_v2.DeepseekV2RotaryEmbedding": ComplexRotary,
    "llama4.Llama4TextRotaryEmbedding": ComplexRotary,
    "llama4.Llama4TextAttention": Llama4Attention,
    "llama4.Llama4TextMoe": Llama4Mixture,
    "falcon.FalconModel": FalconModel,
    "falcon.FalconAttention": FalconAttention,
    "bloom.BloomAttention": BloomAttention,
    "mpt.MptAttention": MptAttention,
    "xglm.XGLMAttention": XglmAttention,
    "xglm.XGLMSinusoidalPositionalEmbedding": XglmPositions,
    "gpt_neo.GPTNeoSelfAttention": GptNeoAttention,
    "openai.Attention": OpenAiAttention,
    "recurrent_gemma.RecurrentGemmaRecurrentBlock": RecurrentGemmaBlock,
    "recurrent_gemma.RecurrentGemmaRglru": RecurrentGemmaUnit,
    "minimax.MiniMaxLightningAttention": LightningAttention,
    "minimax_m3_vl.MiniMaxM3VLAttention": sparse_quirks.MiniMaxAttention,
    "deepseek_v4.DeepseekV4Attention": sparse_quirks.DeepseekV4Attention,
    "mistral_large4.MistralLarge4TextAttention": sparse_quirks.MistralLarge4Attention,
    "qwen4_moe.Qwen4MoeTextNGramEmbedding": sparse_quirks.NGramEmbedding,
}
FUNCTIONS: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "deepseek_v2": {"apply_rotary_emb": partial(rotate_pairs, 1)},
    "llama4_text": {"apply_rotary_emb": partial(rotate_pairs, 2)},
    "deepseek_v4": sparse_quirks.DEEPSEEK_V4_FUNCTIONS,
}
