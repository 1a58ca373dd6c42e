"""An estimate of the bytes that one token moves between devices, made without tracing the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from sharding.config.types import DTYPE_BYTES, Rule
from sharding.ir.outline import Outline
from sharding.ir.paging import PAGE_SIZE, is_by_tokens
from sharding.ir.race import EXCHANGED
from sharding.plan.matching import match_defaults
from sharding.plan.types import Plan, Stage
from sharding.theta.placement import Replicated, Split

_FLOAT_BYTES = DTYPE_BYTES["float32"]


@dataclass(frozen=True)
class Traffic:
    """What one stage moves for one token."""

    collectives: int
    collective_bytes: int  # what all its ranks put into them; all of it is float32
    onward_bytes: int  # the hidden state, for the next stage
    expert_trips: int = 0  # to its expert devices and back
    expert_bytes: int = 0  # that go either way


def estimate_traffic(plan: Plan) -> list[Traffic] | None:
    """By stage. None for a model without default rules, whose collectives only `export` finds."""
    if not plan.outline.rules:
        return None
    hidden, head = plan.outline.sizes["hidden"], plan.outline.head
    names = tuple(it.name for it in plan.outline.weights if not plan.outline.is_encoders(it))
    leaders, (*_, decoder) = _leaders(names, plan.outline.rules) - {head}, plan.outline.parts.values()
    estimates = []
    for stage in plan.stages:
        width, split = len(stage.devices), _split_weights(stage)
        trips = len(stage.expert_devices.weights.keys() & leaders) if stage.expert_devices else 0
        sizes = [hidden] * (len(split & leaders) + trips * (width > 1))
        sizes += [*(EXCHANGED if head in split else ()), *_around_attention(plan.outline, stage)]
        onward = hidden * DTYPE_BYTES[plan.config.dtype] * (stage.layers[-1] in decoder[:-1])
        receivers = min(len(stage.groups[-1].devices), plan.outline.chosen_experts)
        routed = 2 * trips * receivers * hidden * _FLOAT_BYTES
        estimates.append(Traffic(len(sizes), sum(sizes) * width * _FLOAT_BYTES, onward, trips, routed))
    return estimates


@lru_cache(maxsize=1)  # a search asks for each of its layouts
def _leaders(names: tuple[str, ...], rules: tuple[Rule, ...]) -> frozenset[str]:
    """A weight that leads in the family's rules ends a block, whose ranks' results are then summed."""
    return frozenset(name for name, rule in match_defaults(names, rules).items() if not rule.follow)


def _split_weights(stage: Stage) -> set[str]:
    return {name for name, it in stage.weights.items() if isinstance(it.placement, Split)}


def _around_attention(outline: Outline, stage: Stage) -> Iterator[int]:
    """The floats of each exchange that a cache split by tokens adds, in all ranks' result."""
    heads = outline.sizes.get("heads", 1)
    for state in outline.states if stage.splits_tokens else ():
        if state.kind != "paged" or not is_by_tokens(stage.states.get(state.name, Replicated())):
            continue
        planes, kv_heads, _, width = state.shape
        # The queries, the softmax's denominators, and the results; before those, the keys and values.
        sizes = [heads * width // 4, heads, heads * width, *[kv_heads * width // 2] * planes * (kv_heads > 1)]
        for _ in range(sum(layer in stage.layers for layer in state.layers)):
            yield from [state.budget or PAGE_SIZE] if state.index_flops else sizes


def total_bytes(traffic: list[Traffic]) -> int:
    return sum(stage.collective_bytes + stage.onward_bytes + stage.expert_bytes for stage in traffic)
