"""Which vision tower each type of model has."""

from typing import Any

from sharding.errors import InputError, Position
from sharding.frontends.transformers.multimodal.patch_towers import Gemma4, Glm4, Glm5, Kimi, Mistral3, Qwen
from sharding.frontends.transformers.multimodal.square_towers import Gemma3, Llama4, Llava
from sharding.frontends.transformers.multimodal.tower import Tower

_EXPORT_TEXT = "remove `image` from `inputs` to export its text model"

# By the model's type, with the types of tower that its class can call.
TOWERS: dict[str, tuple[type[Tower], tuple[str, ...]]] = {
    "llava": (Llava, ("clip_vision_model", "siglip_vision_model")),
    "gemma3": (Gemma3, ("siglip_vision_model",)),
    "mistral3": (Mistral3, ("pixtral",)),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], (Qwen, ())),
    **dict.fromkeys(["qwen4", "qwen4_moe"], (Qwen, ())),
    **dict.fromkeys(["glm4v", "glm4v_moe"], (Glm4, ())),
    "glm46v": (Glm4, ("glm4v_vision", "glm4v_moe_vision")),
    "glm5_next": (Glm5, ()),
    "gemma4": (Gemma4, ("gemma4_vision",)),
    "llama4": (Llama4, ()),
    "kimi_k25": (Kimi, ()),
}


def tower_of(model: Any, at: Position | None) -> Tower:
    config = model.config
    if config.model_type not in TOWERS or getattr(config, "vision_config", None) is None:
        message = f"shardc has no vision tower for `{config.model_type}`, only for {', '.join(TOWERS)}"
        raise InputError(message, at=at, hint=_EXPORT_TEXT)
    kind, known = TOWERS[config.model_type]
    if known and (own := config.vision_config.model_type) not in known:
        message = f"this `{config.model_type}` has a `{own}` tower, and shardc takes {' or '.join(known)}"
        raise InputError(message, at=at, hint=_EXPORT_TEXT)
    return kind(model)
