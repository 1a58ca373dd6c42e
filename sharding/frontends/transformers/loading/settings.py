"""config.json as transformers reads it. This loads none of its modelling code, and none of a checkpoint's."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from sharding.errors import InputError, did_you_mean
from sharding.theta.json_fields import Fields, Locate

# These could name code to fetch, or say how weights are stored, which is shardc's to read.
_WITHHELD = (
    "auto_map",
    "quantization_config",
    "compression_config",
    "attn_implementation",
    "_attn_implementation",
)
_WITHOUT_EFFECT = (
    "transformers_version",
    "_name_or_path",
    "dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
)
_MAX_LAYERS = 10_000


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def read_config(settings: Mapping[str, Any], locate: Locate = lambda key: None) -> Any:
    quieten()
    fields, known = Fields(settings, locate), transformers.CONFIG_MAPPING
    family = fields.read("model_type", str, "a name in quotes")
    if family not in known:
        # A near name is usually another architecture, so only a slip of case or spacing gets a suggestion.
        tidied = family.strip().lower()
        slips = [name for name in (tidied, tidied.replace("-", "_")) if name in known]
        hint = (
            f"transformers {transformers.__version__} has no such model, and a checkpoint's code is "
            "never run; bring your own module with `model.factory`"
        )
        raise fields.unsupported("model_type", did_you_mean(tidied, slips) or hint)
    if isinstance(settings.get("num_hidden_layers"), int):
        fields.integer("num_hidden_layers", most=_MAX_LAYERS)
    with tempfile.TemporaryDirectory(prefix="shardc-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_without(settings, _WITHHELD)))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class checks its settings in its own way
            cause = " ".join(str(error).split())[:300]
            hint = "correct it, or restore the config.json that came with the weights"
            raise InputError(f"transformers refuses config.json: {cause}", hint=hint) from None


def spelled_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With every default filled in, and without what changes no module."""
    return _without(json.loads(read_config(settings).to_json_string(use_diff=False)), _WITHOUT_EFFECT)


def _without(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: _without(it, names) if isinstance(it, dict) else it
        for key, it in settings.items()
        if key not in names
    }
