"""A decoder's limits whose defaults depend on the devices: the size of a step, and the snapshots."""

from collections.abc import Iterable, Iterator, Mapping

from sharding.ir.outline import Outline
from sharding.ir.paging import CPU_STEP, CPU_STEP_WITH_EXPERTS, GPU_STEP, SCORED_TOKENS
from sharding.plan.footprint import needs_snapshots
from sharding.targets import Target


def step_limit_choices(
    outline: Outline, limits: Mapping[str, int], targets: Iterable[Target]
) -> Iterator[dict[str, int]]:
    """From the defaults down to the least that works. A plan takes the first that fits its memory."""
    if outline.kind != "decoder":
        yield {}
        return
    batch = limits["batch"]
    on_cpu = CPU_STEP_WITH_EXPERTS if any(it.stacked for it in outline.weights) else CPU_STEP
    step = limits.get("step", on_cpu if any(it.kind == "cpu" for it in targets) else GPU_STEP)
    snapshots = batch if needs_snapshots(outline, limits) else 0
    while True:
        chosen = {"step": step, "outputs": max(batch, min(step, SCORED_TOKENS)), "snapshots": snapshots}
        yield {name: limits.get(name, it) for name, it in chosen.items()}
        if "step" not in limits and step > CPU_STEP:
            step //= 2
        elif snapshots:
            snapshots //= 2
        else:
            break
    if "step" not in limits:
        yield {"step": step, "outputs": batch, "snapshots": limits.get("snapshots", 0)}
