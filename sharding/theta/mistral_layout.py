"""Mistral's own layout: params.json, in the words of a config.json."""

from typing import Any

from sharding.errors import InputError
from sharding.theta.json_file import JsonFile

PARAMS = "params.json"
EMBEDDING = "tok_embeddings.weight"  # the key that tells this layout
MARK = "mistral_layout"  # in the config: the keys are Mistral's, and a head's pairs are neighbours

_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "max_seq_len": "max_position_embeddings",
    **{
        it: it for it in ("head_dim", "vocab_size", "rope_theta", "sliding_window", "max_position_embeddings")
    },
}
_EXPERT_NAMES = {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
_YARN_NAMES = {
    **{it: it for it in ("factor", "original_max_position_embeddings")},
    "beta": "beta_fast",
    "alpha": "beta_slow",
    "apply_scale": "apply_scale",
}
_WITHOUT_EFFECT = ("vision_encoder", "multimodal", "max_batch_size", "model_type")
_NEEDED = ("dim", "n_layers", "hidden_dim", "n_heads", "norm_eps", "vocab_size")


def as_config(params: JsonFile) -> dict[str, Any]:
    given = {key: it for key, it in params.data.items() if it is not None and key not in _WITHOUT_EFFECT}
    if absent := [key for key in _NEEDED if key not in given]:
        hint = "shardc reads the params.json of Mistral's models; take any other in transformers' layout"
        raise InputError(f"{params.where} has no `{absent[0]}`", hint=hint)
    if given.pop("causal", True) is not True:
        raise _refusal(params, "causal")
    experts = _translated(params, given.pop("moe", {}), _EXPERT_NAMES, "moe")
    config = {
        "model_type": "mixtral" if experts else "mistral",
        MARK: True,
        "sliding_window": None,
        "rope_theta": 1e6 if experts else 1e4,
        "num_key_value_heads": given["n_heads"],
        "tie_word_embeddings": False,
    }
    if yarn := _translated(params, given.pop("yarn", {}), _YARN_NAMES, "yarn"):
        gain = {} if yarn.pop("apply_scale", True) else {"attention_factor": 1.0}
        config["rope_scaling"] = {"rope_type": "yarn", **yarn, **gain}
    return config | experts | _translated(params, given, _NAMES, "")


def _translated(params: JsonFile, section: Any, names: dict[str, str], path: str) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise _refusal(params, path)
    if unknown := [key for key, it in section.items() if key not in names and it not in (None, False)]:
        raise _refusal(params, f"{path}.{unknown[0]}".lstrip("."))
    return {names[key]: it for key, it in section.items() if key in names}


def _refusal(params: JsonFile, key: str) -> InputError:
    return InputError(
        f"`{key}` in {params.where} is not implemented",
        at=params.position(key),
        hint="take this model in transformers' layout, with config.json",
    )


def key_in_params(key: str) -> str:
    """What params.json calls a setting of config.json."""
    return next((own for own, usual in _NAMES.items() if usual == key), key)
