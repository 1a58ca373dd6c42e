"""The table of built-in families: from a `config.json` to the settings of its model, without torch."""

from collections.abc import Callable, Mapping
from typing import Any

from sharding.errors import InputError, did_you_mean
from sharding.frontends.builtin import bert_settings, gpt2_settings, llama_settings
from sharding.frontends.builtin.base_settings import Settings
from sharding.theta.json_fields import Fields, Locate

__all__ = ["READERS", "Settings", "read_settings"]

READERS: Mapping[str, Callable[[Fields], Settings]] = {
    "bert": bert_settings.read_bert,
    "gemma2": llama_settings.read_gemma2,
    "gemma3": llama_settings.read_gemma3,
    "gemma3_text": llama_settings.read_gemma3_text,
    "gpt2": gpt2_settings.read_gpt2,
    "llama": llama_settings.read_llama,
    "mistral": llama_settings.read_mistral,
    "mixtral": llama_settings.read_mixtral,
    "phi3": llama_settings.read_phi3,
    "qwen2": llama_settings.read_qwen2,
    "qwen3": llama_settings.read_qwen3,
    "qwen3_moe": llama_settings.read_qwen3_moe,
}

_OWN_MODULE = "bring your own module with `model.factory`"


def read_settings(config: Mapping[str, Any], locate: Locate = lambda key: None) -> Settings:
    """`locate` finds a key's place in the file, for errors."""
    fields = Fields(config, locate)
    family = fields.get("model_type")
    if family is None:
        raise InputError(
            "the model's family is unknown: the weights have no config.json with a `model_type`",
            hint=f"put the model's config.json beside the weights, or {_OWN_MODULE}",
        )
    if not isinstance(family, str) or family not in READERS:
        # A near name is usually another architecture, so only a slip of case or spacing gets a suggestion.
        tidied = str(family).strip().lower().replace("-", "_")
        hint = did_you_mean(tidied, READERS) if tidied in READERS else None
        raise fields.unsupported("model_type", hint or f"{_OWN_MODULE}; built in are {', '.join(READERS)}")
    return READERS[family](fields)
