"""Where a bundle put each weight, read back from the pieces of its parameters."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from sharding.bundle.manifest import Parameter, Piece, Stage
from sharding.errors import InputError
from sharding.export.parameters import as_parameter
from sharding.ir.outline import Outline, Weight
from sharding.plan.layout import routed_experts
from sharding.theta import Quantized
from sharding.theta.placement import Placement, Range, Replicated, Split

Box = tuple[Range, ...]


def recorded_placements(stage: Stage, outline: Outline) -> dict[str, Placement]:
    first, last = stage.layers
    by_name: list[dict[str, list[Parameter]]] = [defaultdict(list) for _ in stage.devices]
    for named, device in zip(by_name, stage.devices, strict=True):
        for parameter in sorted(device.parameters, key=lambda it: (len(it.name), it.name)):
            named[parameter.name].append(parameter)
            base, _, number = parameter.name.rpartition("#")  # a second parameter of one key
            if number.isdecimal():
                named[base].append(parameter)
    placements, turns = {}, Counter[Parameter]()
    elsewhere = routed_experts(outline) if stage.experts else set()
    held = (it for it in outline.weights if any(first <= layer <= last for layer in it.needed_at))
    for weight in (it for it in held if it.name not in elsewhere):
        whole = as_parameter(weight, "values", weight.tensor.parts()["values"])
        found = [[boxes for it in named[whole.name] if (boxes := _boxes(it, whole))] for named in by_name]
        if not all(found):
            raise InputError(
                f"the model now reads `{weight.keys[0]}`, which the stage of layers {first}-{last} lacks",
                hint="its code has changed since the export; export it again",
            )
        # Tied weights take the parameters of their key in turn, and share one where they are cut alike.
        placements[weight.name] = _placement(
            weight, whole, [own[min(turns[whole], len(own) - 1)] for own in found]
        )
        turns[whole] += 1
    return placements


def _boxes(shard: Parameter, whole: Parameter) -> list[Box]:
    """Where the shard's pieces are in the whole. None, unless all of them are."""
    boxes = [next(filter(None, (_box(piece, it) for it in whole.pieces)), ()) for piece in shard.pieces]
    return boxes if all(boxes) or not whole.shape else []


def _box(piece: Piece, whole: Piece) -> Box | None:
    inner, outer = ((it.experts, *it.ranges) if it.experts else it.ranges for it in (piece, whole))
    pairs = list(zip(inner, outer, strict=False))
    if piece.key != whole.key or not all(
        low <= start and stop <= high for (start, stop), (low, high) in pairs
    ):
        return None
    return tuple(
        (at + start - low, at + stop - low)
        for at, ((start, stop), (low, _)) in zip(whole.at, pairs, strict=True)
    )


def _placement(weight: Weight, whole: Parameter, ranks: Sequence[list[Box]]) -> Placement:
    tensor = weight.tensor
    for dim, size in enumerate(tensor.shape):
        own, each = tensor.stored_axis("values", dim) if isinstance(tensor, Quantized) else (dim, 1)
        held = [_merged({box[own] for box in boxes}) for boxes in ranks]
        if any(ranges != [(0, whole.shape[own])] for ranges in held):
            return Split(dim, tuple(tuple((a * each, min(b * each, size)) for a, b in it) for it in held))
    return Replicated()


def _merged(ranges: set[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged
