"""A last look at a plan: every weight is whole in each stage that needs it."""

from sharding.errors import ShardcError
from sharding.plan.types import Plan
from sharding.theta.placement import Placement, Replicated


def covers(placement: Placement, shape: tuple[int, ...]) -> bool:
    """Whether the ranks' ranges leave no index out, and none is empty or out of bounds."""
    if isinstance(placement, Replicated):
        return True
    reached = 0
    for start, stop in sorted(held for ranges in placement.ranges for held in ranges):
        if not 0 <= start <= reached or stop <= start:
            return False
        reached = max(reached, stop)
    return reached == shape[placement.dim] and all(placement.ranges)


def check_coverage(plan: Plan) -> None:
    stage_of = {layer: stage for stage in plan.stages for layer in stage.layers}
    for weight in plan.outline.weights:
        for layer in weight.needed_at:
            groups = stage_of[layer].groups if layer in stage_of else ()
            placed = next((it.weights[weight.name] for it in groups if weight.name in it.weights), None)
            if placed is None or not covers(placed.placement, tuple(weight.tensor.shape)):
                raise ShardcError(
                    f"the plan's shards do not cover `{weight.name}`, which layer {layer} needs",
                    hint="this is a fault in shardc; please report it with the config",
                )
