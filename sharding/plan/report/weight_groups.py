"""A stage's weights as a person thinks of them: one entry for what repeats in every layer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sharding.config.stage_checks import spell_range
from sharding.config.types import EXPERTS, Config
from sharding.ir.outline import Weight
from sharding.plan.types import PlacedWeight
from sharding.theta import Lazy
from sharding.theta.placement import Range, Split


@dataclass(frozen=True)
class WeightGroup:
    """Weights that differ only in their layer."""

    pattern: str  # their name, with a `*` for the layer
    layers: tuple[int, ...]  # none for a weight outside the layers
    example: PlacedWeight


def group_weights(weights: Iterable[PlacedWeight]) -> list[WeightGroup]:
    groups: dict[tuple[str, Hashable], list[PlacedWeight]] = defaultdict(list)
    for placed in weights:
        tensor = placed.weight.tensor
        alike = tensor.shape, tensor.dtype, tensor.quantization, placed.sharded.placement, placed.rule
        groups[_pattern(placed.weight), alike].append(placed)
    return [
        WeightGroup(pattern, tuple(it.weight.layer for it in group if it.weight.layer is not None), group[0])
        for (pattern, _), group in groups.items()
    ]


def _pattern(weight: Weight) -> str:
    words = weight.name.split(".")
    if str(weight.layer) in words:
        words[words.index(str(weight.layer))] = "*"
    return ".".join(words)


def spell_numbers(numbers: Iterable[int]) -> str:
    """Runs are shortened: `0-3, 5`."""
    runs: list[range] = []
    for number in numbers:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == number else number, number + 1))
    return ", ".join(map(spell_range, runs))


def spell_ranges(ranges: Iterable[Range]) -> str:
    return " + ".join(f"{start}:{stop}" for start, stop in ranges)


def spell_type(tensor: Lazy) -> str:
    return tensor.quantization.kind if tensor.quantization else str(tensor.dtype)


def spell_shape(weight: Weight) -> str:
    """Its stored shape, whose dimensions rules name."""
    shape = weight.tensor.shape
    experts = f"{shape[0]} experts of " if weight.stacked else ""
    return f"{experts}{spell_type(weight.tensor)} {list(shape[weight.stacked :])}"


def spell_placement(placed: PlacedWeight) -> str:
    """In the words of a rule."""
    placement, stacked = placed.sharded.placement, placed.weight.stacked
    if not isinstance(placement, Split):
        return "replicated" if len(placed.sharded.devices) > 1 else "whole"
    return f"split {EXPERTS if stacked and placement.dim == 0 else placement.dim - stacked}"


def spell_rule(placed: PlacedWeight) -> str:
    """The deciding rule as YAML."""
    rule = placed.rule
    if rule is None:
        return "no rule matches"
    if rule.split is None:
        return f'"{rule.pattern}": replicate'
    parts = rule.parts if isinstance(rule.parts, int) else f"[{', '.join(map(str, rule.parts))}]"
    given = {
        "unit": list(rule.unit) if isinstance(rule.unit, tuple) else rule.unit,
        "parts": parts,
        "follow": rule.follow,
    }
    options = "".join(f", {key}: {value}" for key, value in given.items() if value not in (1, None))
    return f'"{rule.pattern}": {{split: {rule.split}{options}}}'


def spell_origin(placed: PlacedWeight, config: Config) -> str:
    """Where the deciding rule is written, with no path of this machine."""
    rule = placed.rule
    if rule is None or rule.at is None:
        return ""
    built_in = "" if any(rule is own for own in config.rules) else "built-in "
    return f"{built_in}{Path(rule.at.file).name}:{rule.at.line}"


def remark(placed: PlacedWeight) -> str:
    """What a reader would not expect from the rule alone."""
    placement = placed.sharded.placement
    if isinstance(placement, Split):
        held = sum(map(placement.size, range(len(placement.ranges))))
        return "shards overlap" if held > placed.weight.tensor.shape[placement.dim] else ""
    if placed.obstacle:
        return f"not split: {placed.obstacle}"
    follows = placed.rule and placed.rule.follow and len(placed.sharded.devices) > 1
    return "not split: every rank needs all of it to follow its leader" if follows else ""
