"""Which layout gives the quickest answer, or the most tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from sharding.config.memory import format_bytes
from sharding.errors import CheckError, InputError
from sharding.ir.estimate import Estimate
from sharding.ir.paging import PAGE_SIZE
from sharding.plan.types import Plan, Stage
from sharding.plan.warnings import UNEVEN, imbalance

Goal = Literal["latency", "throughput"]

ANSWER_TOKENS = 128  # latency is the time of an answer of so many
CLOSE = 1.05  # estimates within this are no reason to prefer a layout
_PIPELINE_BUSY = 0.9  # steps of unequal length leave stages idle, which an estimate does not count


@dataclass(frozen=True)
class Layout:
    plan: Plan
    estimate: Estimate | None

    @property
    def excess(self) -> int:
        return max(max(0, it.peak_bytes - it.memory) if it.memory else 0 for it in self.plan.devices)

    @property
    def answer_seconds(self) -> float:
        estimate = self.estimate
        return (
            estimate.first_token_seconds + ANSWER_TOKENS / estimate.decode_tokens_per_second
            if estimate
            else 0
        )

    @property
    def name(self) -> str:
        """Pipeline x tensor, for each run of equal stages."""
        stages, replicas = self.plan.stages, self.plan.config.replicas
        is_mixed = len(set(map(_card_of, self.plan.groups))) > 1
        runs = groupby((len(it.devices), _card_of(it) * is_mixed) for it in stages)
        parts = [" + ".join(f"{len(list(run))} x {width} {card}".strip() for (width, card), run in runs)]
        if any(stage.experts for stage in stages):
            parts.append("whole experts")
        if experts := next(filter(None, (stage.expert_devices for stage in stages)), None):
            parts.append(f"experts on {_card_of(experts)}")
        if any(stage.spec.shares for stage in stages):
            parts.append("unequal shares")
        if any(stage.splits_tokens for stage in stages):
            parts.append("split cache")
        return f"{replicas} replicas of {', '.join(parts)}" if replicas > 1 else ", ".join(parts)

    def cost(self, goal: Goal) -> float:
        """Without an estimate, the narrowest is best."""
        if self.estimate is None:
            return 1 / len(self.plan.stages) / (self.plan.config.replicas if goal == "throughput" else 1)
        if goal == "latency":
            return self.answer_seconds
        return 1 / self.estimate.batch_tokens_per_second / (_PIPELINE_BUSY if self.plan.stages[1:] else 1)


def _card_of(group: Stage) -> str:
    return group.target.product or str(group.target)


def ranked(layouts: Sequence[Layout], goal: Goal, more_devices: str) -> list[Layout]:
    """Those that fit, the best first, and of each name only the best. `more_devices` says how to get such.

    Of those that are about as good as the best, latency takes the fewest replicas and throughput the most.
    Then one with even ranks leads.
    """
    if not layouts:
        raise InputError("this model has too few layers and heads for so many devices", hint="give fewer")
    fitting = sorted((it for it in layouts if not it.excess), key=lambda it: it.cost(goal))
    if not fitting:
        raise _nothing_fits(layouts, more_devices)

    def drawbacks(layout: Layout) -> tuple[int, bool]:
        replicas = layout.plan.config.replicas * (1 if goal == "latency" else -1)
        return replicas, imbalance([it.total_bytes for it in layout.plan.devices]) > UNEVEN

    best = min((it for it in fitting if it.cost(goal) <= CLOSE * fitting[0].cost(goal)), key=drawbacks)
    by_name: dict[str, Layout] = {}
    for layout in (best, *fitting):
        by_name.setdefault(layout.name, layout)
    return list(by_name.values())


def _nothing_fits(layouts: Sequence[Layout], more_devices: str) -> CheckError:
    nearest, ways = min(layouts, key=lambda it: it.excess), [more_devices]
    limits = nearest.plan.limits
    if any(all(it.weight_bytes < (it.memory or it.peak_bytes) for it in own.plan.devices) for own in layouts):
        options = (
            {"--cache-tokens": PAGE_SIZE} if "tokens" in limits else {"--batch": 1, "--context": PAGE_SIZE}
        )
        values = {
            "--cache-tokens": limits.get("tokens", 0),
            "--batch": limits["batch"],
            "--context": limits["context"],
        }
        if lowered := " or ".join(name for name, least in options.items() if values[name] > least):
            ways.append(f"lower {lowered}")
    over = format_bytes(nearest.excess)
    message = f"no layout fits: in the nearest, {nearest.name}, a device is {over} over its budget"
    return CheckError(message, hint=", or ".join(ways))


def reason_for(best: Layout, goal: Goal, is_only: bool) -> str:
    if is_only:
        return "it is the only layout that fits"
    if best.estimate is None:
        return "of the layouts that fit, its stages are the narrowest, so it moves least"
    if goal == "latency":
        return (
            f"of the layouts that fit, it answers soonest; {best.estimate.decode_bound} bounds its decoding"
        )
    bound = best.estimate.batch_bound
    return f"of the layouts that fit, it gives a full batch the most tokens; {bound} bounds that"
