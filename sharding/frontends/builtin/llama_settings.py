"""The families that are Llama but for a few settings: how each reads `config.json`, and their weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from sharding.frontends.builtin.base_settings import (
    HEAD,
    MAX_LAYERS,
    Settings,
    Shapes,
    linear_shapes,
    read_activation,
    with_any_prefix,
)
from sharding.frontends.builtin.rotary_settings import Rope, read_gemma3_ropes, read_rope
from sharding.theta.json_fields import Fields
from sharding.theta.mistral_layout import MARK

_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_MISTRAL_NAMES = {
    **_MIXTRAL_NAMES,
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


@dataclass(frozen=True)
class Experts:
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    mlp_only_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class LlamaSettings(Settings):
    architecture = "llama"
    kind = "decoder"
    layers_path = "model.layers"
    embedding = "model.embed_tokens.weight"
    attention_output = "self_attn.o_proj.weight"

    rms_norm_eps: float
    rope_parameters: Rope
    query_pre_attn_scalar: float  # attention scores are divided by its square root
    local_rope_parameters: Rope | None = None  # of the sliding layers, if they have their own
    sliding_window: int = 0
    sliding_layers: tuple[int, ...] = ()
    attention_bias: bool = False  # on queries, keys and values
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    fused: bool = False  # one weight for queries, keys and values, and one for gate and up
    gemma: bool = False  # scaled embeddings, norms that scale by 1 + weight, and a norm after each block too
    attn_logit_softcapping: float = 0.0
    final_logit_softcapping: float = 0.0
    experts: Experts | None = None
    mistral_layout: bool = False  # other keys, and the features that turn together are neighbours

    @property
    def refill_at(self) -> int | None:
        rope = self.rope_parameters
        return rope.original_max_position_embeddings if rope.rope_type == "longrope" else None

    @property
    def chosen_experts(self) -> int:
        return self.experts.num_experts_per_tok if self.experts else 1

    def window_of(self, layer: int) -> int:
        return self.sliding_window if layer in self.sliding_layers else 0

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.mlp_only_layers else None

    def sizes(self) -> dict[str, int]:
        sizes = super().sizes()
        if self.experts:
            sizes["experts"] = self.experts.num_experts
            sizes["expert_intermediate"] = self.experts.moe_intermediate_size
        return sizes

    def shapes_before_layers(self) -> Shapes:
        return {self.embedding: (self.vocab, self.hidden)}

    def layer_shapes(self, layer: int) -> Shapes:
        norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if self.gemma else [])]
        return {
            **self._attention_shapes(),
            **self._mlp_shapes(layer),
            **{f"{norm}_layernorm.weight": (self.hidden,) for norm in norms},
        }

    def shapes_after_layers(self) -> Shapes:
        return {"model.norm.weight": (self.hidden,), HEAD: (self.vocab, self.hidden)}

    def spellings(self, name: str) -> list[str]:
        if self.mistral_layout:
            return [
                ".".join(_MISTRAL_NAMES.get(part, part) for part in name.removeprefix("model.").split("."))
            ]
        names = [name]
        if self.family == "mixtral" and ".mlp." in name:
            parts = name.replace(".mlp.", ".block_sparse_moe.").split(".")
            names.insert(0, ".".join(_MIXTRAL_NAMES.get(part, part) for part in parts))
        if self.family in ("gemma3", "gemma3_text"):
            names += [f"language_model.{name}", f"model.language_model.{name.removeprefix('model.')}"]
        return list(dict.fromkeys(key for name in names for key in with_any_prefix(name, "model.")))

    def _attention_shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"qkv": queries + 2 * keys} if self.fused else {"q": queries, "k": keys, "v": keys}
        shapes: Shapes = {}
        for name, width in widths.items():
            shapes |= linear_shapes(f"self_attn.{name}_proj", width, self.hidden, self.attention_bias)
        shapes |= linear_shapes("self_attn.o_proj", self.hidden, queries, self.attention_output_bias)
        if self.qk_norm:
            shapes |= {f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
        return shapes

    def _mlp_shapes(self, layer: int) -> Shapes:
        if experts := self.experts_of(layer):
            count, width = experts.num_experts, experts.moe_intermediate_size
            return {
                "mlp.gate.weight": (count, self.hidden),
                "mlp.experts.gate_proj.weight": (count, width, self.hidden),
                "mlp.experts.up_proj.weight": (count, width, self.hidden),
                "mlp.experts.down_proj.weight": (count, self.hidden, width),
            }
        width = self.intermediate
        shapes: Shapes = {}
        for name, outputs in ({"gate_up": 2 * width} if self.fused else {"gate": width, "up": width}).items():
            shapes |= linear_shapes(f"mlp.{name}_proj", outputs, self.hidden, self.mlp_bias)
        return shapes | linear_shapes("mlp.down_proj", self.hidden, width, self.mlp_bias)


# What transformers assumes for an absent key. Published files do leave keys out, Gemma 3's above all.
_LLAMA: Mapping[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_MISTRAL = {
    **_LLAMA,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_MIXTRAL = {
    **_MISTRAL,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN2 = {
    **_LLAMA,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3 = {**_QWEN2, "head_dim": 128}
_QWEN3_MOE = {
    **_QWEN2,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
}
_GEMMA2 = {
    **_LLAMA,
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = {
    **_GEMMA2,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "final_logit_softcapping": None,
}
_GEMMA3_FULL_EVERY = 6
_PHI3 = {
    **_LLAMA,
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def read_llama(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_LLAMA)
    return replace(_with_attention_bias(_read(config, "llama"), config), mlp_bias=config.flag("mlp_bias"))


def read_mistral(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_MISTRAL)
    return _with_layer_types(_read(config, "mistral"), config, lambda layer: config.has("sliding_window"))


def read_mixtral(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_MIXTRAL)
    settings = _with_one_window(_read(config, "mixtral"), config)
    count_key = config.spelling("num_experts", "num_local_experts")
    return replace(settings, experts=_read_experts(config, count_key, settings.intermediate, normalize=True))


def read_qwen2(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_QWEN2)
    return _with_qwen_windows(replace(_read(config, "qwen2"), attention_bias=True), config)


def read_qwen3(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_QWEN3)
    settings = _with_attention_bias(replace(_read(config, "qwen3"), qk_norm=True), config)
    return _with_qwen_windows(settings, config)


def read_qwen3_moe(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_QWEN3_MOE)
    settings = _with_attention_bias(replace(_read(config, "qwen3_moe"), qk_norm=True), config)
    if config.flag("use_sliding_window"):
        settings = _with_one_window(settings, config)
    count_key = config.spelling("num_local_experts", "num_experts")
    if not config.integer(count_key, least=0):
        return settings
    width, step = config.integer("moe_intermediate_size"), config.integer("decoder_sparse_step")
    experts = _read_experts(config, count_key, width, normalize=config.flag("norm_topk_prob"))
    listed = []
    if config.has("mlp_only_layers"):
        listed = config.list_of("mlp_only_layers", "layer numbers", int)
    dense = tuple(layer for layer in range(settings.layers) if layer in listed or (layer + 1) % step)
    return replace(settings, experts=replace(experts, mlp_only_layers=dense))


def read_gemma2(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_GEMMA2)
    return replace(
        _read_gemma(config, "gemma2", full_every=2),
        attn_logit_softcapping=config.optional_number("attn_logit_softcapping") or 0.0,
    )


def read_gemma3_text(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_GEMMA3)
    full_every = config.optional_integer("sliding_window_pattern") or _GEMMA3_FULL_EVERY
    return replace(_read_gemma(config, "gemma3_text", full_every), qk_norm=True)


def read_gemma3(config: Fields) -> LlamaSettings:
    """The text part of a model that also sees images. The head is the outer model's, and has no soft cap."""
    tied = config.flag("tie_word_embeddings") if config.has("tie_word_embeddings") else True
    text = read_gemma3_text(config.section("text_config"))
    return replace(text, family="gemma3", tied=tied, final_logit_softcapping=0.0)


def read_phi3(config: Fields) -> LlamaSettings:
    config = config.with_defaults(_PHI3)
    return _with_one_window(replace(_read(config, "phi3"), fused=True), config)


def _read(config: Fields, family: str, activation_key: str = "hidden_act") -> LlamaSettings:
    config.require("is_causal", True, "decoders attend only to earlier tokens")
    config.require("per_layer_config", {}, "all layers must have the same sizes")
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.optional_integer("num_key_value_heads") or heads
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of `num_attention_heads`, {heads}")
    head_dim = config.optional_integer("head_dim") or hidden // heads
    if head_dim < 2 or head_dim % 2:
        key = "head_dim" if config.has("head_dim") else "num_attention_heads"
        raise config.error(key, f"gives heads of {head_dim} dimensions, but they are rotated in pairs")
    if family == "gemma3_text":
        rope, local_rope = read_gemma3_ropes(config, head_dim)
    else:
        rope, local_rope = read_rope(config, head_dim, phi=family == "phi3"), None
    return LlamaSettings(
        family=family,
        layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        vocab=config.integer("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        intermediate=config.integer("intermediate_size"),
        activation=read_activation(config, activation_key),
        tied=config.flag("tie_word_embeddings"),
        max_context=max(config.integer("max_position_embeddings"), rope.reach()),
        rms_norm_eps=config.number("rms_norm_eps", allow_zero=True),
        rope_parameters=rope,
        local_rope_parameters=local_rope,
        query_pre_attn_scalar=float(head_dim),
        mistral_layout=config.has(MARK),
    )


def _read_gemma(config: Fields, family: str, full_every: int) -> LlamaSettings:
    config.require("use_bidirectional_attention", False, "decoders attend only to earlier tokens")
    settings = replace(
        _with_attention_bias(_read(config, family, "hidden_activation"), config),
        gemma=True,
        query_pre_attn_scalar=config.number("query_pre_attn_scalar"),
        final_logit_softcapping=config.optional_number("final_logit_softcapping") or 0.0,
    )
    return _with_layer_types(settings, config, lambda layer: (layer + 1) % full_every != 0)


def _read_experts(config: Fields, count_key: str, width: int, *, normalize: bool) -> Experts:
    if read_activation(config, "hidden_act") != "silu":
        raise config.unsupported("hidden_act", "experts are implemented with silu")
    count = config.integer(count_key)
    return Experts(count, config.integer("num_experts_per_tok", most=count), width, normalize)


def _with_attention_bias(settings: LlamaSettings, config: Fields) -> LlamaSettings:
    bias = config.flag("attention_bias")
    return replace(settings, attention_bias=bias, attention_output_bias=bias)


def _with_one_window(settings: LlamaSettings, config: Fields) -> LlamaSettings:
    return _with_window(settings, config, [config.has("sliding_window")] * settings.layers)


def _with_qwen_windows(settings: LlamaSettings, config: Fields) -> LlamaSettings:
    enabled = config.flag("use_sliding_window")
    first = settings.layers
    if enabled and config.has("sliding_window"):
        first = config.integer("max_window_layers", least=0)
    settings = _with_layer_types(settings, config, lambda layer: layer >= first)
    if settings.sliding_layers and not enabled:
        raise config.invalid("use_sliding_window", "true, as `layer_types` has sliding layers")
    return settings


def _with_layer_types(
    settings: LlamaSettings, config: Fields, slides: Callable[[int], bool]
) -> LlamaSettings:
    """Windows as `layer_types` lists them; without that list, in the layers that `slides` picks."""
    if not config.has("layer_types"):
        return _with_window(settings, config, [slides(layer) for layer in range(settings.layers)])
    known = ("full_attention", "sliding_attention")
    types = config.list_of("layer_types", " and ".join(known), Literal[known], settings.layers)
    return _with_window(settings, config, [kind == "sliding_attention" for kind in types])


def _with_window(settings: LlamaSettings, config: Fields, slides: list[bool]) -> LlamaSettings:
    layers = tuple(layer for layer, sliding in enumerate(slides) if sliding)
    window = config.integer("sliding_window") if layers else 0
    return replace(settings, sliding_window=window, sliding_layers=layers)
