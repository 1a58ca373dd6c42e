"""Vision towers for images of any size. The host cuts them into patches, grouped by the token they become."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.config.types import InputSpec
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.multimodal.parts import Given
from sharding.frontends.transformers.multimodal.tower import Tower


class Mistral3(Tower):
    def _describe(self, vision: Any) -> None:
        self._takes_patches(self.config.spatial_merge_size, vision.num_channels * vision.patch_size**2)

    def _features(self, given: Given) -> Tensor:
        tower, projector, patches = self.tower, self.inner.multi_modal_projector, given["patches"]
        hidden = tower.ln_pre(_convolved(tower.patch_conv, patches.flatten(0, 1)))[None]
        turns = tower.rotary_emb(hidden, given["patch_places"].flatten(0, 1))
        hidden = projector.norm(self._through_layers(hidden, position_embeddings=turns)[0])
        merged = projector.patch_merger.merging_layer(hidden.view(*patches.shape[:2], -1).mT.flatten(1))
        features: Tensor = projector.linear_2(projector.act(projector.linear_1(merged)))
        return features

    def _image(self, given: Given) -> dict[str, Tensor]:
        size, places = self.tower.patch_size, given["patch_places"].flatten(0, 1).long()
        rows, columns = (places[-1] + 1).tolist()
        ordered = given["patches"].flatten(0, 1)[(places[:, 0] * columns + places[:, 1]).argsort()]
        sizes = (rows * size, columns * size)
        pixels = functional.fold(ordered.T[None], sizes, size, stride=size)
        return {"pixel_values": pixels, "image_sizes": torch.tensor([sizes])}


class Gemma4(Tower):
    """Its processor pads all images to one number of patches, and counts the column before the row."""

    marks = ("mm_token_type_ids",)

    def _describe(self, vision: Any) -> None:
        self._takes_patches(vision.pooling_kernel_size, self.tower.patch_embedder.input_proj.in_features)
        if self.config.text_config.use_bidirectional_attention == "vision":
            self.whole_images = "in windows"

    def _used(self, layers: list[nn.Module]) -> list[nn.Module]:
        return layers

    def _features(self, given: Given) -> Tensor:
        tower, embedder = self.tower, self.tower.patch_embedder
        patches, places = self._image(given).values()
        hidden = embedder(patches, places, places[..., 0] < 0)
        turns = tower.encoder.rotary_emb(hidden, places)
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=turns, position_ids=places)
        pooled = hidden.float().view(*given["patches"].shape[:2], -1).mean(1) * tower.pooler.root_hidden_size
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        features: Tensor = self.inner.embed_vision(pooled.to(hidden.dtype))
        return features

    def _image(self, given: Given) -> dict[str, Tensor]:
        row, column = given["patch_places"].flatten(0, 1)[None].long().unbind(-1)
        return {
            "pixel_values": given["patches"].flatten(0, 1)[None],
            "image_position_ids": torch.stack([column, row], -1),
        }


class Gridded(Tower):
    """A tower that is told each image's grid, and rotates by a patch's row and column."""

    def _takes_grid(self, merged: int) -> None:
        self._takes_patches(merged, self.tower.patch_embed.proj.weight[0].numel())
        self.inputs += (InputSpec("grid", (2,), "int32"),)

    def _used(self, layers: list[nn.Module]) -> list[nn.Module]:
        return list(getattr(self.tower, "blocks", layers))

    def _embedded(self, given: Given) -> Tensor:
        return _convolved(self.tower.patch_embed.proj, given["patches"].flatten(0, 1))

    def _states(self, hidden: Tensor, given: Given) -> list[Tensor]:
        """After each layer."""
        states, turns = [hidden], self.tower.rotary_emb(hidden, given["patch_places"].flatten(0, 1))
        with _attending_to_all_patches(self.tower):
            for layer in self.layers:
                states.append(layer(states[-1], cu_seqlens=None, position_embeddings=turns))
        return states[1:]

    def _image(self, given: Given) -> dict[str, Tensor]:
        grid = torch.tensor([[1, *given["grid"].tolist()]])
        return {"pixel_values": given["patches"].flatten(0, 1), "image_grid_thw": grid}


class Qwen(Gridded):
    has_places, marks = True, ("mm_token_type_ids",)

    def _describe(self, vision: Any) -> None:
        self._takes_grid(vision.spatial_merge_size)
        self._deeper = [it for it in getattr(self.tower, "deepstack_visual_indexes", ()) if it < vision.depth]
        self.features_per_token = 1 + len(self._deeper)

    def _features(self, given: Given) -> Tensor:
        tower, hidden = self.tower, self._embedded(given)
        positions = _stretched(tower.pos_embed.weight, given, "bilinear", align_corners=True)
        states = self._states(hidden + positions.to(hidden.dtype), given)
        deeper = (
            tower.deepstack_merger_list[tower.deepstack_visual_indexes.index(number)](states[number])
            for number in sorted(self._deeper)
        )
        return torch.cat([tower.merger(states[-1]), *deeper], -1)


class Glm5(Gridded):
    def _describe(self, vision: Any) -> None:
        self._takes_grid(vision.spatial_merge_size)

    def _features(self, given: Given) -> Tensor:
        hidden = self.tower.post_layernorm(self._states(self._embedded(given), given)[-1])
        by_token = hidden.view(*given["patches"].shape[:2], -1).mT.flatten(1)
        features: Tensor = self.tower.merger(_convolved(self.tower.downsample, by_token))
        return features


class Glm4(Glm5):
    has_places, marks = True, ("mm_token_type_ids",)

    def _embedded(self, given: Given) -> Tensor:
        hidden: Tensor = self.tower.post_conv_layernorm(super()._embedded(given))
        table = self.tower.embeddings.position_embedding.weight
        return hidden + _stretched(table, given, "bicubic").to(hidden.dtype)


class Kimi(Gridded):
    """Its own code takes the patches row by row."""

    def _describe(self, vision: Any) -> None:
        self._takes_grid(vision.merge_kernel_size[0])

    def _features(self, given: Given) -> Tensor:
        table, hidden = self.tower.patch_embed.pos_emb.position_embeddings, self._embedded(given)
        hidden = hidden + _stretched(table.flatten(0, 1), given, "bicubic").to(hidden.dtype)
        hidden = self.tower.final_layernorm(self._states(hidden, given)[-1])
        features: Tensor = self.inner.mm_projector(hidden.view(*given["patches"].shape[:2], -1))[:, 0]
        return features

    def _image(self, given: Given) -> dict[str, Tensor]:
        image, (row, column) = super()._image(given), given["patch_places"].flatten(0, 1).unbind(-1)
        ordered = image["pixel_values"][(row * given["grid"][1] + column).argsort()]
        return image | {"pixel_values": ordered.view(-1, *self.tower.patch_embed.proj.weight.shape[1:])}


def _convolved(convolution: Any, windows: Tensor) -> Tensor:
    """A convolution whose windows do not overlap is a matmul."""
    return functional.linear(windows, convolution.weight.flatten(1), convolution.bias)


@contextmanager
def _attending_to_all_patches(tower: nn.Module) -> Iterator[None]:
    """Only on the path for FlashAttention does it not split the patches by image."""
    functions: dict[str, Any] = {
        "is_flash_attention_requested": lambda *_: True,
        "get_max_seqlen": lambda *_, **__: None,
    }
    with library.functions_replaced(tower, functions):
        yield


def _stretched(table: Tensor, given: Given, mode: str, *, align_corners: bool = False) -> Tensor:
    """A square of learnt positions, interpolated at each patch."""
    side, places = round(len(table) ** 0.5), given["patch_places"].flatten(0, 1)
    (rows, down), (columns, across) = (
        library.interpolation_taps(places[:, axis], given["grid"][axis].float(), side, mode, align_corners)
        for axis in (0, 1)
    )
    taps = (rows[:, :, None] * side + columns[:, None]).flatten(1)
    weights = (down[:, :, None] * across[:, None]).flatten(1)
    positions: Tensor = (functional.embedding(taps, table).float() * weights[..., None]).sum(1)
    return positions
