"""How the built-in families use their matrices, from the names alone. A test holds this to their graphs."""

from sharding.frontends.builtin.settings import Settings
from sharding.frontends.uses import Use
from sharding.ir.outline import Outline

_TABLES = ("embed_tokens", "wte", "wpe", "word_embeddings", "position_embeddings", "token_type_embeddings")
_BEFORE_MLP = ("pre_feedforward_layernorm", "post_attention_layernorm")
# By the end of a module's name, the norms that may come before it. The first that the model has does.
_NORMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), ("input_layernorm",)),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "gate"), _BEFORE_MLP),
    "c_attn": ("ln_1",),
    "c_fc": ("ln_2",),
    "intermediate.dense": ("attention.output.LayerNorm",),
    "lm_head": ("model.norm", "transformer.ln_f"),
}


def family_uses(outline: Outline, settings: Settings) -> dict[str, Use]:
    names, offset = {weight.name for weight in outline.weights}, float(getattr(settings, "gemma", False))
    uses = {}
    for weight in (it for it in outline.weights if len(it.tensor.shape) > 1):
        module = f".{weight.name.removesuffix('.weight')}"
        layer = "" if weight.layer is None else f"{settings.layers_path}.{weight.layer}."
        norms = next((norms for ending, norms in _NORMS.items() if module.endswith(f".{ending}")), ())
        gain = next((name for norm in norms if (name := f"{layer}{norm}.weight") in names), None)
        leaf = module.rpartition(".")[2]
        uses[weight.name] = Use(
            "table" if leaf in _TABLES else "router" if leaf == "gate" else "matmul",
            leaf in ("c_attn", "c_fc", "c_proj"),
            gain,
            offset if gain else 0,
        )
    return uses
