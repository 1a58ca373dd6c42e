"""How wide a stage of a model can be."""

from sharding.errors import InputError, Position
from sharding.ir.outline import Outline


def check_width(
    outline: Outline, width: int, experts: bool, width_at: Position | None, experts_at: Position | None
) -> None:
    counts = [weight.tensor.shape[0] for weight in outline.weights if weight.stacked]
    if experts and not counts:
        raise InputError(
            f"`experts` is set, but this {outline.family} model has no experts",
            at=experts_at,
            hint="remove it",
        )
    bounds = {"attention heads": outline.sizes.get("heads"), "experts": min(counts) if experts else None}
    for bound, what in sorted((bound, what) for what, bound in bounds.items() if bound):
        if width > bound:
            raise InputError(
                f"{width} devices in a stage are more than the model's {bound} {what}",
                at=width_at,
                hint=f"the most that works is {bound}; more devices can go into more stages",
            )
