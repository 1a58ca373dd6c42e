"""transformers' own ViT, as it is."""

from typing import Any

from torch import nn
from transformers import ViTConfig, ViTForImageClassification

# transformers renames these as it loads a checkpoint. shardc wants the state dict to have the stored keys.
STORED_AS = {
    "vit.layers.": "vit.encoder.layer.",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def build(config: dict[str, Any]) -> nn.Module:
    model: nn.Module = ViTForImageClassification(ViTConfig(**config))
    model.register_state_dict_post_hook(use_stored_keys)
    return model


def use_stored_keys(model: nn.Module, state: dict[str, Any], *_: object) -> None:
    for name in list(state):
        key = name
        for part, stored in STORED_AS.items():
            key = key.replace(part, stored)
        state[key] = state.pop(name)
