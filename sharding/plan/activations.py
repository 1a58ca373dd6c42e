"""The memory that a device needs during a call, beside its weights and its state."""

import math
from collections.abc import Iterable, Mapping

from sharding.ir.outline import Outline
from sharding.plan.types import PlacedWeight
from sharding.theta.layout import with_item
from sharding.theta.placement import Split

_FLOAT_BYTES = 4
_HIDDEN_STATES = 8  # at once: a layer's argument, its norm, its result, and the copies between calls
_EXCHANGED_HEADS = 4
_ROOM = 1.125  # a module's pool keeps an eighth to spare


def local_shape(placed: PlacedWeight, rank: int) -> tuple[int, ...]:
    shape, placement = placed.weight.tensor.shape, placed.placement
    return with_item(shape, placement.dim, placement.size(rank)) if isinstance(placement, Split) else shape


def activation_bytes(
    outline: Outline,
    weights: Iterable[PlacedWeight],
    rank: int,
    limits: Mapping[str, int],
    splits_tokens: bool,
) -> int:
    """The peak of the engine's largest call. `weights` are one of each kind on the stage."""
    if outline.largest_values:
        sizes = (size * math.prod(limits[name] for name in names) for size, names in outline.largest_values)
        return int(sum(sizes) * _ROOM)
    batch, context, hidden = limits["batch"], limits["context"], outline.sizes.get("hidden", 0)
    tokens, widest, logits, scored = batch * context, 0, 0, 0
    if outline.kind == "decoder":
        tokens = min(tokens, max(limits["step"], batch))
    positions, encoding = outline.encoder.most_positions(context) if outline.encoder else 0, 0
    for placed in weights:
        shape, weight = local_shape(placed, rank), placed.weight
        if weight.layer is not None and outline.is_encoders(weight) and len(shape) == 2:
            encoding = max(encoding, positions * (4 * max(shape) + _HIDDEN_STATES * min(weight.tensor.shape)))
        elif weight.name == outline.head:
            # The matmul's two results and a copy: of whole logits for each row, or of this rank's share of
            # a prompt's that is scored, which take the layers' memory over.
            logits, scored = 3 * batch * weight.tensor.shape[0], 3 * limits["outputs"] * shape[0]
        elif weight.layer is not None and len(shape) == 2 + weight.stacked:
            # Gate and up run at once, and each has its sums so far beside its result.
            widest = max(widest, 4 * max(shape[-2:]) * (outline.chosen_experts if weight.stacked else 1))
    widest = max(widest, int(context * max((it.index_scores for it in outline.states), default=0)))
    if splits_tokens:  # a rank then has the queries and results of all heads, and their exchanged copies
        width = max(it.shape[-1] for it in outline.states if it.kind == "paged")
        widest = max(widest, _EXCHANGED_HEADS * outline.sizes.get("heads", 1) * width)
    return int(
        max(encoding, scored, tokens * (widest + _HIDDEN_STATES * hidden) + logits) * _FLOAT_BYTES * _ROOM
    )
