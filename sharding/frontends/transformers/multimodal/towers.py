"""Vision towers. Their own `forward` loops over images and their sizes, so each is called here for one image.

Where sizes vary, the host cuts an image into patches, grouped by the token that they become.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.config.types import InputSpec
from sharding.errors import InputError, Position
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.building import layers_in
from sharding.frontends.transformers.multimodal.parts import Given, Part
from sharding.ir.batch import Batch
from sharding.ir.encoder import Encoder

_EXPORT_TEXT = "remove `image` from `inputs` to export its text model"


class Tower(Part):
    """A vision tower, whose features take the place of an image's token embeddings."""

    features_per_token = 1  # more go to the first layers, and not to the embedding
    has_places = False  # a token has a position in time, height and width

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.config, self.inner = model.config, model.model
        self.tower = self.inner.visual if hasattr(self.inner, "visual") else self.inner.vision_tower
        self.layers = self._used(layers_in(self.tower))
        self._describe(self.config.vision_config)
        width = self.features_per_token * self.config.get_text_config().hidden_size
        self.decoder_inputs = (
            InputSpec("image_features", ("step", width), "float32"),
            InputSpec("image_ends", ("step",), "int32"),
            *[InputSpec("places", ("step", 3), "int32")] * self.has_places,
        )

    def _used(self, layers: list[nn.Module]) -> list[nn.Module]:
        """A projector may read other layers than the last. The first hidden state is the layers' input."""
        chosen = getattr(self.config, "vision_feature_layer", -1)
        self._chosen = [it % (len(layers) + 1) for it in ([chosen] if isinstance(chosen, int) else chosen)]
        return layers[: max(1, *self._chosen)]

    def _through_layers(self, hidden: Tensor, **named: Any) -> Tensor:
        states = [hidden]
        for layer in self.layers[: max(self._chosen)]:
            states.append(layer(states[-1], None, **named))
        return torch.cat([states[it] for it in self._chosen], -1)

    def _describe(self, vision: Any) -> None:
        positions = self.tower.embeddings.num_positions
        self.encoder = Encoder("image", len(self.layers), positions, image_token=self.config.image_token_id)
        self.inputs = (
            InputSpec("pixel_values", (1, vision.num_channels, *[vision.image_size] * 2), "float32"),
        )

    def _takes_patches(self, merged: int, elements: int) -> None:
        self.encoder = Encoder("image", len(self.layers), 0, merged**2, self.config.image_token_id)
        self.inputs = (
            InputSpec("patches", ("source", merged**2, elements), "float32"),
            InputSpec("patch_places", ("source", merged**2, 2), "int32"),
        )

    def encode(self, given: Given) -> dict[str, Tensor]:
        return {"features": self._features(given).float()}

    def _features(self, given: Given) -> Tensor:
        features: Tensor = self.inner.get_image_features(given["pixel_values"]).pooler_output[0]
        return features

    @contextmanager
    def decoding(self, batch: Batch[Tensor]) -> Iterator[dict[str, Any]]:
        assert batch.image_features is not None
        assert batch.image_ends is not None
        embedded = self.model.get_input_embeddings()(batch.tokens[None].long())
        first, *deeper = batch.image_features[None].chunk(self.features_per_token, -1)
        positions = batch.positions[None] if batch.places is None else batch.places[None].permute(2, 0, 1)

        def with_deeper(_: nn.Module, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, named | ({"deepstack_visual_embeds": deeper} if deeper else {})

        with self.inner.language_model.register_forward_pre_hook(with_deeper, with_kwargs=True):
            yield {
                "inputs_embeds": torch.where((batch.image_ends > 0)[None, :, None], first, embedded),
                "position_ids": positions.long(),
            }

    def _image(self, given: Given) -> dict[str, Tensor]:
        """As the model's processor gives it."""
        return {"pixel_values": given["pixel_values"]}

    def unchanged_results(self, given: Given) -> dict[str, Tensor]:
        found = self.inner.get_image_features(**self._image(given), return_dict=True)
        each = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
        return {"features": torch.cat([it[0] for it in each], -1)}

    def as_arguments(self, given: Given) -> dict[str, Any]:
        if self.inputs[0].name not in given:
            return {"input_ids": given["tokens"][None].long()}
        is_image = given["image_ends"][None] > 0
        tokens = torch.where(is_image, self.config.image_token_id, given["tokens"]).long()
        marks = ["mm_token_type_ids"] * self.has_places + ["token_type_ids"] * self.encoder.is_seen_whole
        return {"input_ids": tokens, **self._image(given), **dict.fromkeys(marks, is_image.long())}


class Gemma3(Tower):
    def _describe(self, vision: Any) -> None:
        super()._describe(vision)
        self.encoder = replace(self.encoder, is_seen_whole=True)
        self.tower.use_head = False


class Llava(Tower):
    def _features(self, given: Given) -> Tensor:
        embedded = self.tower.embeddings(given["pixel_values"])
        hidden = self._through_layers(getattr(self.tower, "pre_layrnorm", nn.Identity())(embedded))
        skipped = self.config.vision_feature_select_strategy == "default"
        features: Tensor = self.inner.multi_modal_projector(hidden[0, int(skipped) :])
        return features


class Mistral3(Tower):
    def _describe(self, vision: Any) -> None:
        self._takes_patches(self.config.spatial_merge_size, vision.num_channels * vision.patch_size**2)

    def _features(self, given: Given) -> Tensor:
        tower, projector, patches = self.tower, self.inner.multi_modal_projector, given["patches"]
        hidden = tower.ln_pre(functional.linear(patches.flatten(0, 1), tower.patch_conv.weight.flatten(1)))[
            None
        ]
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


class Qwen(Tower):
    has_places = True

    def _describe(self, vision: Any) -> None:
        self._takes_patches(vision.spatial_merge_size, self.tower.patch_embed.proj.weight[0].numel())
        self.inputs += (InputSpec("grid", (2,), "int32"),)
        self._deeper = [it for it in getattr(self.tower, "deepstack_visual_indexes", ()) if it < vision.depth]
        self.features_per_token = 1 + len(self._deeper)

    def _used(self, layers: list[nn.Module]) -> list[nn.Module]:
        return list(self.tower.blocks)

    def _features(self, given: Given) -> Tensor:
        tower, places = self.tower, given["patch_places"].flatten(0, 1)
        projection = tower.patch_embed.proj
        hidden = functional.linear(
            given["patches"].flatten(0, 1), projection.weight.flatten(1), projection.bias
        )
        hidden = hidden + self._stretched_positions(places, given["grid"]).to(hidden.dtype)
        turns, deeper = tower.rotary_emb(hidden, places), []
        # Only on that path does its attention take all the patches at once.
        whole: dict[str, Any] = {
            "is_flash_attention_requested": lambda *_: True,
            "get_max_seqlen": lambda *_, **__: None,
        }
        with library.functions_replaced(tower, whole):
            for number, block in enumerate(self.layers):
                hidden = block(hidden, cu_seqlens=None, position_embeddings=turns)
                if number in self._deeper:
                    merger = tower.deepstack_merger_list[tower.deepstack_visual_indexes.index(number)]
                    deeper.append(merger(hidden))
        return torch.cat([tower.merger(hidden), *deeper], -1)

    def _stretched_positions(self, places: Tensor, grid: Tensor) -> Tensor:
        """Its square of learnt positions, stretched bilinearly over the image."""
        side = self.tower.num_grid_per_side
        at = places.float() * (side - 1) / (grid.float() - 1).clamp(min=1)
        low, beyond = at.floor().long(), at - at.floor()
        taps: Sequence[tuple[Tensor, Tensor]] = ((low, 1 - beyond), ((low + 1).clamp(max=side - 1), beyond))
        first, *others = (
            self.tower.pos_embed(row[:, 0] * side + column[:, 1]).float() * down[:, :1] * across[:, 1:]
            for row, down in taps
            for column, across in taps
        )
        total: Tensor = sum(others, first)
        return total

    def _image(self, given: Given) -> dict[str, Tensor]:
        grid = torch.tensor([[1, *given["grid"].tolist()]])
        return {"pixel_values": given["patches"].flatten(0, 1), "image_grid_thw": grid}


# By the model's type, with the types of tower that its class can call.
TOWERS: dict[str, tuple[type[Tower], tuple[str, ...]]] = {
    "llava": (Llava, ("clip_vision_model", "siglip_vision_model")),
    "gemma3": (Gemma3, ("siglip_vision_model",)),
    "mistral3": (Mistral3, ("pixtral",)),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], (Qwen, ())),
}


def tower_of(model: Any, at: Position | None) -> Tower:
    config = model.config
    if config.model_type not in TOWERS or not hasattr(config, "vision_config"):
        message = f"shardc has no vision tower for `{config.model_type}`, only for {', '.join(TOWERS)}"
        raise InputError(message, at=at, hint=_EXPORT_TEXT)
    kind, known = TOWERS[config.model_type]
    if known and (own := config.vision_config.model_type) not in known:
        message = f"this `{config.model_type}` has a `{own}` tower, and shardc takes {' or '.join(known)}"
        raise InputError(message, at=at, hint=_EXPORT_TEXT)
    return kind(model)
