"""A plan's bytes against its devices' memory."""

from sharding.config.memory import format_bytes
from sharding.errors import CheckError
from sharding.plan.types import Device, Plan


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
    if all(device.weight_bytes < (device.memory or 0) for device in over):
        hint = "the weights alone fit: lower `limits` to shrink the cache, or use more devices"
    else:
        hint = "use more devices or more memory; `shardc init` finds the layouts that fit"
    config = plan.config
    raise CheckError(
        message, at=config.stages[worst.stage].memory_at if config.stages else config.memory_at, hint=hint
    )


def fits(plan: Plan) -> bool:
    return not any(map(excess, plan.devices))


def fullest(plan: Plan) -> Device:
    """The device with the largest share of its budget, or without budgets the most bytes."""
    return max(plan.devices, key=lambda device: device.total_bytes / (device.memory or 1))
