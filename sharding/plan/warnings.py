"""What a plan warns of."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from sharding.config.memory import format_bytes
from sharding.plan.matching import generalise
from sharding.plan.types import Stage
from sharding.theta.placement import Split

UNEVEN = 1.1
_BIG_BYTES, _BIG_SHARE = 2**20, 0.05
_WORTH_EVENING_BYTES = 2**28


def imbalance(sizes: Sequence[int]) -> float:
    return max(sizes) / max(1, min(sizes))


def is_uneven(stage: Stage) -> bool:
    sizes = [device.weight_bytes for device in stage.devices]
    return (
        not stage.spec.shares and imbalance(sizes) > UNEVEN and max(sizes) - min(sizes) > _WORTH_EVENING_BYTES
    )


def unevenness(stage: Stage, cure: str | None) -> str:
    least, most = (format_bytes(pick(it.weight_bytes for it in stage.devices)) for pick in (min, max))
    way = (
        f"{cure} evens them out" if cure else "`rules` with finer units, or another width, may even them out"
    )
    return f"the devices of {stage.name} hold from {least} to {most} of weights; {way}"


def no_room(stages: Sequence[Stage]) -> Iterator[str]:
    tight = [it for stage in stages for it in stage.devices if it.memory and it.memory < it.peak_bytes]
    if tight and all(it.total_bytes <= (it.memory or 0) for it in tight):  # else the plan fails anyway
        worst = max(tight, key=lambda it: it.peak_bytes - (it.memory or 0))
        yield (
            f"device {worst.id} fits its budget only without {format_bytes(worst.activation_bytes)} of "
            "activations, which a call needs too"
        )


def uncut(stages: Sequence[Stage]) -> Iterator[str]:
    behind: dict[str, dict[str, None]] = defaultdict(dict)  # the kinds of weight behind each obstacle
    for stage in stages:
        for placed in stage.weights.values():
            if placed.obstacle:
                behind[placed.obstacle][generalise(placed.weight.keys[0])] = None
    for obstacle, kinds in behind.items():
        yield f"replicating {', '.join(f'`{kind}`' for kind in kinds)}: {obstacle}"
    for stage in stages:
        splits = any(isinstance(placed.placement, Split) for placed in stage.weights.values())
        if len(stage.devices) > 1 and not splits:
            yield (
                f"no weight of stage {stage.index} is split, so its {len(stage.devices)} devices all hold "
                "and do the same; `rules` say what to split"
            )


def whole_caches(stages: Sequence[Stage]) -> Iterator[str]:
    asking = [stage for stage in stages if stage.spec.context]
    if asking and not any(stage.splits_tokens for stage in asking):
        yield "`context: true` changes nothing here, since no two ranks would hold the same KV heads"


def big_copies(stages: Sequence[Stage]) -> Iterator[str]:
    """The weights that no rule splits, in a model whose others are split."""
    big: dict[str, None] = {}
    for stage in stages:
        sizes: Counter[str] = Counter()
        for placed in stage.weights.values():
            if placed.rule is None:
                sizes[generalise(placed.weight.keys[0])] += placed.weight.tensor.nbytes
        if any(isinstance(placed.placement, Split) for placed in stage.weights.values()):
            least = max(_BIG_BYTES, _BIG_SHARE * stage.devices[0].weight_bytes)
            big |= dict.fromkeys(kind for kind, size in sizes.items() if size >= least)
    if big:
        yield (
            f"replicating {', '.join(f'`{kind}`' for kind in big)}: no rule splits it, "
            f"and it is over {_BIG_SHARE:.0%} of a device's weights"
        )
