"""A theta with some of its weights derived: untied, merged, cast or quantized, in that order."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from itertools import accumulate

import numpy as np

from sharding.errors import InputError
from sharding.theta.adapter import Adapter
from sharding.theta.casting import FLOATS, Cast
from sharding.theta.dense import Assembled, Dense, Tensor, Tile
from sharding.theta.derived import DerivedStorage
from sharding.theta.layout import DType
from sharding.theta.merging import Change, Merged
from sharding.theta.quantized import Quantized
from sharding.theta.quantizing import Expanded, Quantizer, QuantizeRecipe
from sharding.theta.tree import Theta


def with_changes(
    theta: Theta, adapter: Adapter | None, changes: Mapping[str, Change], untied: Mapping[str, str]
) -> Theta:
    """`untied` gives further keys, each of which starts as a copy of a stored one."""
    sources = {key: theta.stored[untied.get(key, key)] for key in (*untied, *changes)}
    merged = theta.with_storages(
        Merged(key, it.shape, it.dtype, theta.observer, it, changes.get(key, Change()))
        for key, it in sources.items()
    )
    merged.adapter, merged.untied = adapter, untied
    return merged


def with_dtypes(theta: Theta, dtypes: Mapping[str, DType]) -> Theta:
    """Floats only. Any other difference stays, for the caller to find."""

    def cast(key: str, tensor: Tensor, dtype: DType) -> DerivedStorage:
        return Cast(key, tensor.shape, dtype, theta.observer, tensor)

    return theta.with_storages(
        cast(key, tensor, dtype)
        for key, dtype in dtypes.items()
        if (tensor := theta.stored.get(key)) is not None
        and tensor.dtype != dtype
        and {tensor.dtype.name, dtype.name} <= set(FLOATS)
    )


def with_quantized(theta: Theta, recipes: Mapping[str, QuantizeRecipe]) -> Theta:
    """Its entries stay floats. The quantized weights are beside them, under `quantized`."""

    def quantized(key: str, recipe: QuantizeRecipe) -> Quantized:
        source, gain = theta.stored[key], theta.stored.get(recipe.gain or "")
        if isinstance(source.storage, Cast):  # a fine-tune's own digits are rounded only once
            source = source.storage.source
        fits = len(source.shape) in (2, 3) and 0 not in source.shape and recipe.group >= 0
        inputs = source.shape[-1 - recipe.transposed] if fits else None
        if not fits or recipe.group % 8 or (recipe.gain and (gain is None or gain.shape != (inputs,))):
            hint = "the manifest is damaged; export the bundle again"
            raise InputError(f"`{key}` cannot be quantized by its recipe", hint=hint)
        return Quantizer(key, source, recipe, gain, theta.observer).quantized()

    derived = copy(theta)
    derived.quantized = {key: quantized(key, recipe) for key, recipe in recipes.items()}
    return derived


def with_expanded(theta: Theta, room: int = 0) -> Theta:
    """With the numbers that its quantized weights stand for. As many as fit `room` are derived only once."""
    wide, totals = np.dtype(np.float32), accumulate(it.nbytes for it in theta.quantized.values())
    return theta.with_storages(
        Expanded(key, it.shape, wide, theta.observer, it, total <= room)
        for (key, it), total in zip(theta.quantized.items(), totals, strict=True)
    )


def quantized_view(tensor: Dense, wholes: Mapping[str, Quantized]) -> Quantized:
    """The same boxes of the quantized weights as `tensor` is of the floats."""
    placed = []
    for piece in tensor.pieces():
        view = wholes[piece.key]
        for dim, own in enumerate(piece.ranges):
            view = view if own == (0, view.shape[dim]) else view.cut(dim, [own])
        placed.append((piece.at, view))
    first = placed[0][1]
    if first.shape == tensor.shape:
        return replace(first, name=tensor.name)

    def part(role: str, dtype: DType) -> Dense:
        steps, order = (
            first.encoding.coverage(role),
            -1 if first.encoding.format.parts[role].transposed else 1,
        )
        tiles = (
            Tile(
                (
                    *at[:-2],
                    *[index // (step or 1) for index, step in zip(at[-2:], steps, strict=True)][::order],
                ),
                own,
            )
            for at, view in placed
            for _, own in view.parts()[role].tiles()
        )
        return Assembled(tensor.name, first.encoding.stored_shape(role, tensor.shape), dtype, tuple(tiles))

    members = tuple((role, part(role, it.dtype)) for role, it in first.members)
    return Quantized(tensor.name, tensor.shape, first.dtype, first.encoding, members)
