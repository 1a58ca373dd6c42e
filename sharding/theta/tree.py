"""The theta: every weight of a checkpoint, by name."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from sharding.errors import InputError
from sharding.theta.adapter import Adapter
from sharding.theta.checkpoint import Checkpoint
from sharding.theta.dense import Assembled, Dense, Piece, Tensor, Tile
from sharding.theta.derived import DerivedStorage, Observer
from sharding.theta.grouping import group_parts
from sharding.theta.layout import DType, Shape
from sharding.theta.lazy import Lazy
from sharding.theta.placement import Range
from sharding.theta.quantized import Quantized
from sharding.theta.quantizing import origin_of

_HEAD = "lm_head.weight"
_EMBEDDINGS = (".embed_tokens.weight", ".wte.weight")


class Theta(Mapping[str, Lazy]):
    """An immutable mapping of lazy tensors. A quantized weight's stored parts are one entry.

    A tied `lm_head.weight` that is not stored can be indexed, and is an alias of the embedding. As with a
    dict's `__missing__`, iteration, `in` and `get` do not see it, so that nothing is counted twice.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.stored: Mapping[str, Tensor] = MappingProxyType(
            {key: Tensor.whole(storage) for key, storage in checkpoint.storages.items()}
        )
        self._entries = group_parts(self.stored, checkpoint)
        self.observer = Observer()
        self.adapter: Adapter | None = None
        self.untied: Mapping[str, str] = {}  # the keys that the checkpoint lacks, to those that they copy
        self.quantized: Mapping[str, Quantized] = {}  # what `quantize` makes of a weight, by its key

    def with_storages(self, storages: Iterable[DerivedStorage]) -> "Theta":
        """With these in place of the stored tensors of their keys."""
        theta = copy(self)
        if derived := {it.key: Tensor.whole(it) for it in storages}:
            theta.stored = MappingProxyType({**self.stored, **derived})
            theta._entries = group_parts(theta.stored, self.checkpoint)
        return theta

    def tensor_named(self, key: str) -> Tensor | None:
        """What a piece's key stands for: a stored tensor, or a part of a weight that is quantized."""
        weight = self.quantized.get(origin_of(key))
        parts = (it for it in weight.parts().values() if isinstance(it, Tensor)) if weight else ()
        return next((it for it in parts if it.name == key), self.stored.get(key))

    @property
    def config(self) -> dict[str, Any]:
        return self.checkpoint.config

    def __getitem__(self, key: str) -> Lazy:
        if key == _HEAD and key not in self._entries and self.config.get("tie_word_embeddings", True):
            embeddings = [name for name in self._entries if f".{name}".endswith(_EMBEDDINGS)]
            if len(embeddings) == 1:
                return replace(self._entries[embeddings[0]], name=key)
        return self._entries[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Theta of {len(self)} tensors from {self.checkpoint.location}>"


def load_theta(location: str | Path) -> Theta:
    """Open a folder, a .safetensors file, an index or hf://org/name[@revision], reading only headers."""
    return Theta(Checkpoint(location))


def assemble(theta: Theta, name: str, shape: Shape, dtype: DType, pieces: Iterable[Piece]) -> Dense:
    """The tensor that `pieces` describe, in the checkpoint at hand."""
    shape, dtype = tuple(shape), np.dtype(dtype)
    tiles = tuple(Tile(tuple(piece.at), _resolve(theta, piece, dtype)) for piece in pieces)
    if not _covers(tiles, shape):
        raise InputError(
            f"the pieces of `{name}` do not fill its shape {list(shape)} exactly",
            hint="the manifest is damaged; export the bundle again",
        )
    if len(tiles) == 1 and tiles[0].tensor.shape == shape:
        return replace(tiles[0].tensor, name=name)
    return Assembled(name, shape, dtype, tiles)


def _resolve(theta: Theta, piece: Piece, dtype: DType) -> Tensor:
    hint = "these are not the weights of the model that was exported"
    tensor = theta.tensor_named(piece.key)
    if tensor is None:
        raise InputError(f"{theta.checkpoint.location} has no tensor `{piece.key}`", hint=hint)
    if tensor.dtype != dtype:
        raise InputError(f"`{piece.key}` is stored as {tensor.dtype}, but {dtype} is needed", hint=hint)
    if not _within(piece.ranges, tensor.shape):
        wanted = ", ".join(f"{start}:{stop}" for start, stop in piece.ranges)
        raise InputError(f"`{piece.key}` has shape {list(tensor.shape)}, but [{wanted}] is needed", hint=hint)
    return tensor[tuple(slice(*pair) for pair in piece.ranges)]


def _within(box: Sequence[Range], shape: Shape) -> bool:
    return len(box) == len(shape) and all(0 <= a <= b <= n for (a, b), n in zip(box, shape, strict=True))


def _covers(tiles: Sequence[Tile], shape: Shape) -> bool:
    """Whether the tiles fill `shape` with no gap and no overlap."""
    if any(len(tile.tensor.shape) > len(tile.at) or not _within(tile.box, shape) for tile in tiles):
        return False
    if sum(math.prod(tile.tensor.shape) for tile in tiles) != math.prod(shape):
        return False
    # The volume is right, so a gap is left only if two overlap. The tiles' edges make a small grid.
    boxes = [tile.box for tile in tiles]
    edges = [
        sorted({0, size, *(edge for box in boxes for edge in box[dim])}) for dim, size in enumerate(shape)
    ]
    filled = np.zeros([len(each) - 1 for each in edges], bool)
    for box in boxes:
        cells = zip(edges, box, strict=True)
        filled[tuple(slice(bisect_left(each, a), bisect_left(each, b)) for each, (a, b) in cells)] = True
    return bool(filled.all())
