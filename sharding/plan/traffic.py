"""An estimate of the bytes that one token moves between devices, made without tracing the model."""

from dataclasses import dataclass

from sharding.config.types import DTYPE_BYTES
from sharding.ir.race import EXCHANGED
from sharding.plan.matching import match_defaults
from sharding.plan.types import Plan
from sharding.theta.placement import Split


@dataclass(frozen=True)
class Traffic:
    """What one stage moves for one token."""

    collectives: int
    collective_bytes: int  # what all its ranks put into them; all of it is float32
    onward_bytes: int  # the hidden state, for the next stage


def estimate_traffic(plan: Plan) -> list[Traffic] | None:
    """By stage. None for a model without default rules, whose collectives only `export` finds."""
    if not plan.outline.rules:
        return None
    hidden, head = plan.outline.sizes["hidden"], plan.outline.head
    # A weight that leads in the family's rules ends a block, whose ranks' results are then summed.
    weights = [it for it in plan.outline.weights if not plan.outline.is_encoders(it)]
    defaults, (*_, decoder) = match_defaults(weights, plan.outline.rules), plan.outline.parts.values()
    leaders = {name for name, rule in defaults.items() if not rule.follow and name != head}
    estimates = []
    for stage in plan.stages:
        split = {name for name, it in stage.weights.items() if isinstance(it.sharded.placement, Split)}
        sums, exchanges = len(split & leaders), EXCHANGED if head in split else ()
        inner = (sums * hidden + sum(exchanges)) * len(stage.devices) * DTYPE_BYTES["float32"]
        onward = hidden * DTYPE_BYTES[plan.config.dtype] * (stage.layers[-1] in decoder[:-1])
        estimates.append(Traffic(sums + len(exchanges), inner, onward))
    return estimates


def total_bytes(traffic: list[Traffic]) -> int:
    return sum(stage.collective_bytes + stage.onward_bytes for stage in traffic)
