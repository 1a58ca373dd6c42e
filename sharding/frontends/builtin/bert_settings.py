"""How BERT reads `config.json`, and its weights."""

from dataclasses import dataclass

from sharding.frontends.builtin.base_settings import (
    MAX_LAYERS,
    Settings,
    Shapes,
    layer_norm_shapes,
    linear_shapes,
    read_activation,
    read_head_count,
    with_any_prefix,
)
from sharding.theta.json_fields import Fields

_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


@dataclass(frozen=True)
class BertSettings(Settings):
    architecture = "bert"
    kind = "encoder"
    layers_path = "encoder.layer"
    embedding = "embeddings.word_embeddings.weight"
    attention_output = "attention.output.dense.weight"

    type_vocab_size: int
    layer_norm_eps: float

    def shapes_before_layers(self) -> Shapes:
        return {
            self.embedding: (self.vocab, self.hidden),
            "embeddings.position_embeddings.weight": (self.max_context, self.hidden),
            "embeddings.token_type_embeddings.weight": (self.type_vocab_size, self.hidden),
            **layer_norm_shapes("embeddings.LayerNorm", self.hidden),
        }

    def layer_shapes(self, layer: int) -> Shapes:
        shapes: Shapes = {}
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= linear_shapes(f"attention.{name}", self.hidden, self.hidden, bias=True)
        return {
            **shapes,
            **layer_norm_shapes("attention.output.LayerNorm", self.hidden),
            **linear_shapes("intermediate.dense", self.intermediate, self.hidden, bias=True),
            **linear_shapes("output.dense", self.hidden, self.intermediate, bias=True),
            **layer_norm_shapes("output.LayerNorm", self.hidden),
        }

    def shapes_after_layers(self) -> Shapes:
        return {}

    def spellings(self, name: str) -> list[str]:
        legacy = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        )
        return [key for name in dict.fromkeys([name, legacy]) for key in with_any_prefix(name, "bert.")]


def read_bert(config: Fields) -> BertSettings:
    config = config.with_defaults(_DEFAULTS)
    config.require("position_embedding_type", "absolute", "only absolute positions are implemented")
    for key in ("is_decoder", "is_causal", "add_cross_attention"):
        config.require(key, False, "BERT is implemented as an encoder")
    hidden = config.integer("hidden_size")
    heads = read_head_count(config, "num_attention_heads", hidden)
    return BertSettings(
        family="bert",
        layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        vocab=config.integer("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        intermediate=config.integer("intermediate_size"),
        activation=read_activation(config, "hidden_act"),
        tied=False,
        max_context=config.integer("max_position_embeddings"),
        type_vocab_size=config.integer("type_vocab_size"),
        layer_norm_eps=config.number("layer_norm_eps", allow_zero=True),
    )
