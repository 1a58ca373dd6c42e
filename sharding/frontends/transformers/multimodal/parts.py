"""What comes before a decoder: how to call it for `encode`, and how its result reaches the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from sharding.config.types import InputSpec
from sharding.errors import InputError
from sharding.frontends.decoders import unlimited
from sharding.frontends.transformers.layers.step import SourcePages, Step, WholeImages, current_step
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.building import layers_in
from sharding.ir.batch import Batch
from sharding.ir.encoder import Encoder
from sharding.trace.tracer import Traceable

Given = Mapping[str, Tensor]


class Part(ABC):
    """An encoder or a vision tower."""

    encoder: Encoder
    layers: Sequence[nn.Module]
    inputs: tuple[InputSpec, ...]  # of one source
    decoder_inputs: tuple[InputSpec, ...]  # beyond every decoder's
    whole_images: WholeImages = "never"

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def encode(self, given: Given) -> dict[str, Tensor]: ...

    @contextmanager
    @abstractmethod
    def decoding(self, batch: Batch[Tensor]) -> Iterator[dict[str, Any]]:
        """The model's arguments for one step."""

    @abstractmethod
    def as_arguments(self, given: Given) -> dict[str, Any]:
        """What transformers' unchanged model takes for the source in `given`, beside these `tokens`."""

    @abstractmethod
    def unchanged_results(self, given: Given) -> dict[str, Tensor]:
        """What `encode` should give, by transformers' unchanged code."""

    def traceable(self, layers: Sequence[nn.Module]) -> Traceable:
        """`layers` are the whole model's."""
        pages = (InputSpec("source_count", (1,), "int32"), InputSpec("source_table", (1, "table"), "int32"))

        def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
            source = SourcePages(given["source_count"], given["source_table"])
            dtype = self.model.get_input_embeddings().weight.dtype
            with Step(None, dtype, source=source, phase="encoding").current():
                return self.encode(given)

        inputs, shared = (*self.inputs, *pages), tuple(it.name for it in pages)
        span = range(len(layers if self.encoder.leaves_state else self.layers))
        return Traceable(
            self.model, layers, inputs, unlimited(inputs), call, shared, drops_unread=True, span=span
        )


class CrossAttended(Part):
    """The encoder of an encoder-decoder."""

    decoder_inputs = (
        InputSpec("source_count", ("batch",), "int32"),
        InputSpec("source_table", ("batch", "source_table"), "int32"),
    )

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config, self.layers = model.config, layers_in(model.get_encoder())
        if model.main_input_name == "input_ids":
            self.encoder = Encoder("text", len(self.layers))
            self.inputs = (InputSpec("input_ids", (1, "source"), "int32"),)
        elif config.model_type == "whisper":
            self.encoder = Encoder("audio", len(self.layers), config.max_source_positions)
            shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
            self.inputs = (InputSpec("input_features", shape, "float32"),)
        else:
            raise InputError(
                f"{type(model).__name__} takes `{model.main_input_name}`; of such, shardc has only Whisper",
                hint="export its `forward` as your own module, with `model.factory`",
            )

    def _source(self, given: Given) -> dict[str, Tensor]:
        source = given[self.inputs[0].name]
        return {self.inputs[0].name: source if source.is_floating_point() else source.long()}

    def encode(self, given: Given) -> dict[str, Tensor]:
        encoded = BaseModelOutput(self.model.get_encoder()(**self._source(given)).last_hidden_state)
        with (
            replace(current_step.get(), phase="remembering").current(),
            library.functions_replaced(self.model, {}),
        ):
            token = given["source_count"][:, None].long()  # any will do
            self.model(decoder_input_ids=token, encoder_outputs=encoded, use_cache=False)
        return {}

    @contextmanager
    def decoding(self, batch: Batch[Tensor]) -> Iterator[dict[str, Any]]:
        embedding = self.model.get_decoder().get_input_embeddings().weight
        unread = embedding.new_zeros(1, 1, self.model.config.hidden_size)
        yield {"decoder_input_ids": batch.tokens[None].long(), "encoder_outputs": BaseModelOutput(unread)}

    def unchanged_results(self, given: Given) -> dict[str, Tensor]:
        self.model.get_encoder()(**self._source(given))
        return {}

    def as_arguments(self, given: Given) -> dict[str, Any]:
        return {"decoder_input_ids": given["tokens"][None].long(), **self._source(given)}


class PositionsByRow(nn.Module):
    """An encoder-decoder's decoder counts its positions from the cache's length, one for all rows."""

    def forward(self, *arguments: Any, position_ids: Tensor, **named: Any) -> Tensor:
        positions = current_step.get().positions()
        found: Tensor = super().forward(*arguments, position_ids=positions.flatten(), **named)
        return torch.reshape(found, (*positions.shape, found.shape[-1]))
