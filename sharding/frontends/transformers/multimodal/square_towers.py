"""Vision towers that take a square of one size: a whole image, or one of its tiles."""

from typing import Any

import torch
from torch import Tensor, nn

from sharding.frontends.transformers.layers.quirks import rotate_pairs
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.multimodal.parts import Given
from sharding.frontends.transformers.multimodal.tower import Tower


class Gemma3(Tower):
    marks = ("token_type_ids",)
    whole_images = "always"

    def _describe(self, vision: Any) -> None:
        super()._describe(vision)
        self.tower.use_head = False


class Llava(Tower):
    def _features(self, given: Given) -> Tensor:
        embedded = self.tower.embeddings(given["pixel_values"])
        hidden = self._through_layers(getattr(self.tower, "pre_layrnorm", nn.Identity())(embedded))
        skipped = self.config.vision_feature_select_strategy == "default"
        features: Tensor = self.inner.multi_modal_projector(hidden[0, int(skipped) :])
        return features


class Llama4(Tower):
    """It cuts patches with `unfold`, and rotates with complex numbers."""

    def _describe(self, vision: Any) -> None:
        self._takes_pixels(vision, self.tower.num_patches)
        self._turns = torch.view_as_real(self.tower.rotary_emb.freqs_ci).mT.flatten(1)[None]

    def _used(self, layers: list[nn.Module]) -> list[nn.Module]:
        return layers

    def _features(self, given: Given) -> Tensor:
        tower, pixels = self.tower, given["pixel_values"][0]
        side, size = tower.image_size // tower.patch_size, tower.patch_size
        patches = pixels.view(-1, side, size, side, size).permute(1, 3, 0, 2, 4).reshape(side * side, -1)
        hidden = torch.cat([tower.patch_embedding.linear(patches), tower.class_embedding[None]])
        hidden = tower.layernorm_pre(hidden + tower.positional_embedding_vlm)[None]
        rotation = {"vision_apply_rotary_emb": lambda q, k, freqs_ci: rotate_pairs(2, q, k, freqs_ci)}
        with library.functions_replaced(tower, rotation):
            for layer in self.layers:
                (hidden,) = layer(hidden, self._turns)
        merged = tower.vision_adapter(tower.layernorm_post(hidden)[:, :-1])
        features: Tensor = self.inner.multi_modal_projector(merged)[0]
        return features
