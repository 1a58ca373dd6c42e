"""transformers' own ViT, as it is."""

from typing import Any

from torch import nn
from transformers import ViTConfig, ViTForImageClassification


def build(config: dict[str, Any]) -> nn.Module:
    model: nn.Module = ViTForImageClassification(ViTConfig(**config))
    return model
