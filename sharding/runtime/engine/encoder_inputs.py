"""What a model's encoder is given: a text, a sound or an image."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sharding.bundle.manifest import Model
from sharding.ir.paging import pages_for
from sharding.theta.layout import Array

_SAMPLE_GRID = (2, 3)  # tokens


@dataclass(frozen=True, eq=False)
class EncoderInput:
    inputs: Mapping[str, Array]
    positions: int  # that the encoder attends over

    @cached_property
    def key(self) -> bytes:
        digest = hashlib.sha256()
        for array in self.inputs.values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.digest()

    def call(self, first_page: int) -> dict[str, Array]:
        """The arguments of `encode`."""
        table = first_page + np.arange(pages_for(self.positions), dtype=np.int32)[None]
        return {**self.inputs, "source_count": np.array([self.positions], np.int32), "source_table": table}


@dataclass(eq=False)
class PromptImage:
    """An image in a prompt."""

    source: EncoderInput
    at: Array  # the positions of its tokens, rising
    features: Array | None = None  # of those tokens, once it is encoded

    @property
    def end(self) -> int:
        return int(self.at[-1]) + 1


def text_input(tokens: Sequence[int]) -> EncoderInput:
    return EncoderInput({"input_ids": np.array([tokens], np.int32)}, len(tokens))


def patches_input(patches: Array) -> EncoderInput:
    """`patches` are [rows of tokens, columns of tokens, rows of patches in a token, columns, elements]."""
    rows, columns, side, _, elements = patches.shape
    row, column, inner_row, inner_column = np.indices(patches.shape[:-1], np.int32)
    places = np.stack([row * side + inner_row, column * side + inner_column], -1)
    inputs = {
        "patches": patches.reshape(rows * columns, side**2, elements).astype(np.float32),
        "patch_places": places.reshape(rows * columns, side**2, 2),
        "grid": np.array([rows * side, columns * side], np.int32),
    }
    return EncoderInput(inputs, rows * columns * side**2)


def position_ids_of(length: int, images: Sequence[PromptImage]) -> Array:
    """[length, 3]: each token's place in time, height and width. An image takes up its longer side."""
    places = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, 1)
    for image in images:
        corners = image.source.inputs["patch_places"]
        own = np.pad(corners[:, 0] // int(corners.shape[1] ** 0.5), ((0, 0), (1, 0)))
        places[image.at] = places[image.at[0]] + own
        places[image.end :] -= len(own) - own.max() - 1
    return places


def random_input(model: Model, length: int, random: np.random.Generator) -> EncoderInput:
    """A text has this `length`."""
    assert model.encoder
    first = model.encoder_inputs[0]
    if model.encoder.takes == "text":
        return text_input(random.integers(first.below or 1, size=length).tolist())
    if model.encoder.positions:
        noise = random.standard_normal(list(map(int, first.shape)), np.float32)
        return EncoderInput({first.name: noise}, model.encoder.positions)
    side = int(model.encoder.positions_per_token**0.5)
    return patches_input(random.standard_normal((*_SAMPLE_GRID, side, side, int(first.shape[-1]))))
