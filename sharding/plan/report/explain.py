"""Where one weight went."""

from sharding.errors import InputError
from sharding.plan.matching import matcher, nearest_keys
from sharding.plan.report.weight_groups import WeightGroup, group_weights
from sharding.plan.types import Plan, Stage


def find_weight(plan: Plan, key: str) -> list[tuple[Stage, WeightGroup]]:
    """The weights that a key, a name or a glob stands for, in each stage that holds them."""
    matches = matcher(key)
    names = {
        weight.name
        for weight in plan.outline.weights
        if any(map(matches, (weight.name, *weight.keys, *weight.tensor.stored_keys)))
    }
    if not names and any(map(matches, plan.outline.unused)):
        raise InputError(
            f"`{key}` is on no device", hint="the checkpoint has it, but the model never reads it"
        )
    if not names:
        raise InputError(f"the model has no weight `{key}`", hint=nearest_keys(key, plan.outline.weights))
    return [
        (stage, kind)
        for stage in plan.groups
        for kind in group_weights(placed for name, placed in stage.weights.items() if name in names)
    ]
