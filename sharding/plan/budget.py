"""A plan's bytes against its devices' memory."""

from collections.abc import Sequence
from dataclasses import replace

from sharding.config.memory import format_bytes
from sharding.errors import CheckError
from sharding.ir.outline import Outline
from sharding.plan.layout import Ranks, by_tokens, copies_of
from sharding.plan.planner import Planner
from sharding.plan.types import Device, Plan, Stage


def excess(device: Device) -> int:
    """How many bytes a device is over its budget."""
    return max(0, device.total_bytes - device.memory) if device.memory else 0


def check_budget(plan: Plan) -> None:
    over = [device for device in plan.devices if excess(device)]
    if not over:
        return
    worst = max(over, key=excess)
    assert worst.memory is not None
    message = (
        f"device {worst.id} is {format_bytes(excess(worst))} over its budget of "
        f"{format_bytes(worst.memory)}: it holds {format_bytes(worst.weight_bytes)} of weights "
        f"and {format_bytes(worst.cache_bytes)} of cache"
    )
    if len(over) > 1:
        message += f" ({len(over)} of {len(plan.devices)} devices are over)"
    at = plan.group_of(worst).spec.memory_at if plan.config.stages else plan.config.memory_at
    raise CheckError(message, at=at, hint=_way_out(plan, over))


def _way_out(plan: Plan, over: Sequence[Device]) -> str:
    if any(device.weight_bytes >= (device.memory or 0) for device in over):
        return "use more devices or more memory; `shardc init` finds the layouts that fit"
    specs = [
        replace(it.spec, context=it.spec.context or repeats_cache(plan.outline, it)) for it in plan.stages
    ]
    splitting = ", split it with `context: true`" * fits(Planner(plan.config, plan.outline).plan(specs))
    return f"the weights alone fit: lower `limits` to shrink the cache{splitting}, or use more devices"


def repeats_cache(outline: Outline, stage: Stage) -> bool:
    """Whether `context: true` would shrink a cache that its ranks hold at least twice."""
    shares = Ranks.of(stage.spec).shares
    own = (it for it in outline.states if it.name in stage.states)
    own = (it for it in own if copies_of(it, stage.states[it.name], len(shares)) >= 2)
    return not stage.spec.context and any(by_tokens(it, stage.states[it.name], shares) for it in own)


def fits(plan: Plan) -> bool:
    return not any(map(excess, plan.devices))


def fullest(plan: Plan) -> Device:
    """The device with the largest share of its budget, or without budgets the most bytes."""
    return max(plan.devices, key=lambda device: device.total_bytes / (device.memory or 1))
