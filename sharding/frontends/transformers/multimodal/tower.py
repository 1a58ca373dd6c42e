"""What all vision towers share. Their own `forward` loops over images, so each is called here for one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.frontends.transformers.loading.building import layers_in
from sharding.frontends.transformers.multimodal.parts import Given, Part
from sharding.ir.batch import Batch
from sharding.ir.encoder import Encoder

_NAMES = ("visual", "vision_tower", "vision_model")


class Tower(Part):
    """A vision tower, whose features take the place of an image's token embeddings."""

    features_per_token = 1  # more go to the first layers, and not to the embedding
    has_places = False  # a token has a position in time, height and width
    marks: tuple[str, ...] = ()  # the model's arguments that tell an image's tokens from text

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.config, self.inner = model.config, getattr(model, "model", model)
        self.tower = next(getattr(self.inner, name) for name in _NAMES if hasattr(self.inner, name))
        self.layers = self._used(layers_in(self.tower))
        self._describe(self.config.vision_config)
        self.encoder = replace(self.encoder, is_seen_whole=self.whole_images != "never")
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
        self._takes_pixels(vision, self.tower.embeddings.num_positions)

    def _takes_pixels(self, vision: Any, positions: int) -> None:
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
        """The wrapper runs as for text, and the features go into what it hands to its language model."""
        assert batch.image_features is not None
        assert batch.image_ends is not None
        is_image, mark = batch.image_ends[None] > 0, self.config.image_token_id
        first, *deeper = batch.image_features[None].chunk(self.features_per_token, -1)
        positions = batch.positions[None] if batch.places is None else batch.places[None].permute(2, 0, 1)

        def with_features(_: nn.Module, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            changed = {"inputs_embeds": torch.where(is_image[..., None], first, named["inputs_embeds"])}
            return arguments, named | changed | ({"deepstack_visual_embeds": deeper} if deeper else {})

        # Embeddings for each layer, and those of n-grams, read the mark itself.
        mark = mark if mark < self.config.get_text_config().vocab_size else 0
        with self.inner.language_model.register_forward_pre_hook(with_features, with_kwargs=True):
            yield {
                "input_ids": torch.where(is_image, mark, batch.tokens[None]).long(),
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
        return {"input_ids": tokens, **self._image(given), **dict.fromkeys(self.marks, is_image.long())}
