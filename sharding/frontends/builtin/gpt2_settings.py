"""How GPT-2 reads `config.json`, and its weights."""

from dataclasses import dataclass

from sharding.frontends.builtin.base_settings import (
    HEAD,
    MAX_LAYERS,
    Settings,
    Shapes,
    layer_norm_shapes,
    read_activation,
    read_head_count,
    with_any_prefix,
)
from sharding.theta.json_fields import Fields

_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Gpt2Settings(Settings):
    architecture = "gpt2"
    kind = "decoder"
    layers_path = "transformer.h"
    embedding = "transformer.wte.weight"
    attention_output = "attn.c_proj.weight"

    layer_norm_epsilon: float
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def shapes_before_layers(self) -> Shapes:
        return {
            self.embedding: (self.vocab, self.hidden),
            "transformer.wpe.weight": (self.max_context, self.hidden),
        }

    def layer_shapes(self, layer: int) -> Shapes:
        shapes = layer_norm_shapes("ln_1", self.hidden) | layer_norm_shapes("ln_2", self.hidden)
        for name, inputs, outputs in (
            ("attn.c_attn", self.hidden, 3 * self.hidden),
            ("attn.c_proj", self.hidden, self.hidden),
            ("mlp.c_fc", self.hidden, self.intermediate),
            ("mlp.c_proj", self.intermediate, self.hidden),
        ):
            shapes |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
        return shapes

    def shapes_after_layers(self) -> Shapes:
        return layer_norm_shapes("transformer.ln_f", self.hidden) | {HEAD: (self.vocab, self.hidden)}

    def spellings(self, name: str) -> list[str]:
        return with_any_prefix(name, "transformer.")


def read_gpt2(config: Fields) -> Gpt2Settings:
    config = config.with_defaults(_DEFAULTS)
    config.require("add_cross_attention", False, "there is no encoder to attend to")
    config.require("is_causal", True, "decoders attend only to earlier tokens")
    hidden = config.integer(config.spelling("hidden_size", "n_embd"))
    heads = read_head_count(config, config.spelling("num_attention_heads", "n_head"), hidden)
    return Gpt2Settings(
        family="gpt2",
        layers=config.integer(config.spelling("num_hidden_layers", "n_layer"), most=MAX_LAYERS),
        vocab=config.integer("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        intermediate=config.optional_integer("n_inner") or 4 * hidden,
        activation=read_activation(config, "activation_function"),
        tied=config.flag("tie_word_embeddings"),
        max_context=config.integer(config.spelling("max_position_embeddings", "n_positions")),
        layer_norm_epsilon=config.number("layer_norm_epsilon", allow_zero=True),
        scale_attn_weights=config.flag("scale_attn_weights"),
        scale_attn_by_inverse_layer_idx=config.flag("scale_attn_by_inverse_layer_idx"),
    )
