"""Indexing by tensors, as gathers and scatters along one dimension.

IREE compiles the general forms wrongly or not at all: it writes out of bounds for a mask or a negative index.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.ir.source_location import refusal
from sharding.trace.scattering import into_places
from sharding.trace.source_locations import MASK_HINT, current_location

Indices = Sequence[Tensor | None]

_MASKS = (torch.bool, torch.uint8)


def index(x: Tensor, indices: Indices) -> Any:
    given = _given(indices)
    if any(it.dtype in _MASKS for it in given.values()):
        raise refusal("`index` makes a size depend on a mask's data", current_location(), MASK_HINT)
    if len(given) == 1:
        return NotImplemented
    rest = [dim for dim in range(x.dim()) if dim not in given]
    rows: Any = 0
    for dim, chosen in given.items():
        rows = rows * x.shape[dim] + torch.arange(x.shape[dim])[chosen]  # which counts negatives from the end
    table = x.permute(*given, *rest).flatten(0, len(given) - 1)
    result = table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *table.shape[1:]))
    # As in numpy, the indices' shape stands in their place if they are neighbours, and else first.
    place = min(given) if max(given) - min(given) < len(given) else 0
    own = list(range(rows.dim()))
    return result.movedim(own, [place + dim for dim in own]) if place and own else result


def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    given, values = _given(indices), values.to(x.dtype)
    if any(it.dtype in _MASKS for it in given.values()):
        return _put_where(x, given, values, accumulate)
    size = math.prod(x.shape)
    places = torch.ops.aten.index(torch.arange(size).view(x.shape), list(indices))
    while values.dim() > places.dim():
        values = values.select(0, 0)
    return into_places(x, places, values, "sum" if accumulate else "set")


def _put_where(x: Tensor, given: dict[int, Tensor], values: Tensor, accumulate: bool) -> Tensor:
    (first, mask), *others = given.items()
    after = x.dim() - first - mask.dim()
    along_mask = values.shape[: max(0, values.dim() - after)]
    if others or values.dim() > x.dim() or not all(map(is_one, along_mask)):
        raise refusal(
            "it assigns by a mask, and not one value to all that it selects", current_location(), MASK_HINT
        )
    return torch.where(mask.bool().view((*mask.shape, *[1] * after)), x + values if accumulate else values, x)


def is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _given(indices: Indices) -> dict[int, Tensor]:
    return {dim: it for dim, it in enumerate(indices) if it is not None}


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x


def crop_before_padding(x: Tensor, pad: Sequence[int], value: float = 0) -> Any:
    if not any(isinstance(width, int) and width < 0 for width in pad):
        return NotImplemented
    for at, width in enumerate(pad):
        if width < 0:
            dim = -1 - at // 2
            x = x.narrow(dim, 0 if at % 2 else -width, x.shape[dim] + width)
    return torch.constant_pad_nd(x, [torch.sym_max(width, 0) for width in pad], value)
