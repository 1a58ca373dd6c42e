"""Rotary embeddings whose frequencies depend on a row's length. transformers takes the batch's longest."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sharding.frontends.transformers.layers.step import current_step
from sharding.frontends.transformers.loading import library


def scaled_by_length(module: Any) -> Iterator[tuple[str | None, str]]:
    """Each type of layer (None for all) whose rotary type is such, with that type."""
    types = getattr(module, "rope_type", None)
    for layer_type, rope_type in (types if isinstance(types, dict) else {None: types}).items():
        if isinstance(rope_type, str) and (rope_type == "longrope" or "dynamic" in rope_type):
            yield layer_type, rope_type


def switches_at(module: Any, layer_type: str | None) -> int:
    parameters = module.config.rope_parameters
    return int((parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"])


class ByRow(nn.Module):
    """Dynamic scaling changes nothing up to `max_position_embeddings`, which bounds `limits.context`."""

    long_frequencies: dict[str | None, tuple[int, Tensor]]

    def fix_frequencies(self: Any) -> None:
        self.long_frequencies = {}
        for layer_type, rope_type in list(scaled_by_length(self)):
            if rope_type == "longrope":
                limit, compute = switches_at(self, layer_type), library.ROPE_INIT_FUNCTIONS[rope_type]
                self.long_frequencies[layer_type] = (
                    limit,
                    compute(self.config, seq_len=limit + 1, layer_type=layer_type)[0],
                )
            self.rope_type = self.rope_type | {layer_type: "default"} if layer_type else "default"

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        arguments = (x, position_ids, layer_type) if layer_type else (x, position_ids)
        short = super().forward(*arguments)
        if layer_type not in self.long_frequencies:
            return short
        (limit, frequencies), total = self.long_frequencies[layer_type], current_step.get().batch.total
        assert total is not None
        name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        usual = getattr(self, name)
        setattr(self, name, frequencies)
        long = super().forward(*arguments)
        setattr(self, name, usual)
        return tuple(
            torch.where((total > limit)[None, :, None], *pair) for pair in zip(long, short, strict=True)
        )
