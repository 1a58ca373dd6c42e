"""How wide a stage of a model can be."""

from sharding.config.types import StageSpec
from sharding.errors import InputError, Position
from sharding.ir.outline import Outline


def check_stage(outline: Outline, spec: StageSpec) -> None:
    check_width(outline, len(spec.devices), spec.experts, spec.devices_at, spec.experts_at)
    if (experts := spec.expert_devices) is None:
        return
    check_width(outline, 1, True, None, spec.experts_at)
    counts = [it.tensor.shape[0] for it in outline.weights if it.stacked and it.needed_at[0] in spec.layers]
    if outline.kind != "decoder" or not counts:
        cause = "this model is no decoder" if counts else "this stage's layers have none"
        message = f"`experts` names devices for a decoder's routed experts, but {cause}"
        raise InputError(message, at=spec.experts_at, hint="remove it from this stage")
    if len(experts.devices) > min(counts):
        raise InputError(
            f"{len(experts.devices)} devices are more than the model's {min(counts)} experts",
            at=experts.devices_at,
            hint=f"each holds whole experts, so the most that works is {min(counts)}",
        )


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
