"""An estimate of the bytes that one token moves between devices, made without tracing the model."""

from dataclasses import dataclass

from sharding.config.types import DTYPE_BYTES
from sharding.models.base_settings import HEAD
from sharding.plan.types import Plan, Stage
from sharding.theta.placement import Split


@dataclass(frozen=True)
class Traffic:
    """What one stage moves for one token."""

    collectives: int
    collective_bytes: int  # what all its ranks put into them
    onward_bytes: int  # the hidden state, for the next stage


def estimate_traffic(plan: Plan) -> list[Traffic] | None:
    """By stage. None for a user's own module, whose collectives only `export` finds."""
    if plan.config.model:
        return None
    hidden = plan.outline.sizes["hidden"] * DTYPE_BYTES[plan.config.dtype]
    logits = plan.outline.sizes["vocab"] * DTYPE_BYTES["float32"]
    estimates = []
    for stage in plan.stages:
        sums = _count_sums(stage)
        gathers = HEAD in stage.weights and isinstance(stage.weights[HEAD].sharded.placement, Split)
        inner = sums * hidden * len(stage.devices) + gathers * logits
        estimates.append(Traffic(sums + gathers, inner, 0 if stage is plan.stages[-1] else hidden))
    return estimates


def _count_sums(stage: Stage) -> int:
    """One for each split weight that leads a block. A layer's experts are one block."""
    leaders = {
        placed.weight.layer if placed.weight.stacked else name
        for name, placed in stage.weights.items()
        if isinstance(placed.sharded.placement, Split) and placed.rule and not placed.rule.follow
    }
    return len(leaders - {HEAD})


def total_bytes(traffic: list[Traffic]) -> int:
    return sum(stage.collective_bytes + stage.onward_bytes for stage in traffic)
