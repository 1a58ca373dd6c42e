"""A plan as one HTML page that needs nothing outside itself."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from sharding.config.memory import format_bytes
from sharding.plan.budget import excess
from sharding.plan.choosing import ANSWER_TOKENS, Card, Chooser, Layout
from sharding.plan.estimates import estimate_speed
from sharding.plan.report import weight_groups
from sharding.plan.report.weight_groups import WeightGroup
from sharding.plan.traffic import estimate_traffic
from sharding.plan.types import Plan
from sharding.theta.placement import Range, Split

_MARK = '<meta name="generator" content="shardc plan">'


@dataclass(frozen=True)
class _Row:
    """A kind of weight, over all the stages that cut it alike."""

    kind: WeightGroup
    stages: tuple[int, ...]

    @property
    def size(self) -> int:
        sharded = self.kind.example.sharded
        return sharded.shape[sharded.placement.dim] if isinstance(sharded.placement, Split) else 1

    @property
    def ranges(self) -> tuple[tuple[Range, ...], ...]:
        """Each rank's, out of `size`."""
        sharded = self.kind.example.sharded
        if isinstance(sharded.placement, Split):
            return sharded.placement.ranges
        return (((0, 1),),) * len(sharded.devices)


def _rows(plan: Plan) -> list[_Row]:
    groups: dict[Hashable, list[tuple[int, WeightGroup]]] = defaultdict(list)
    for stage in plan.stages:
        for kind in weight_groups.group_weights(stage.weights.values()):
            placed = kind.example
            cut = placed.sharded.placement, len(stage.devices), placed.rule
            groups[kind.pattern, weight_groups.spell_shape(placed.weight), cut].append((stage.index, kind))
    return [
        _Row(
            replace(group[0][1], layers=tuple(layer for _, kind in group for layer in kind.layers)),
            tuple(stage for stage, _ in group),
        )
        for group in groups.values()
    ]


def _layouts(plan: Plan) -> list[Layout]:
    """The plan's own, and then the others that fit the same devices."""
    if (estimate := estimate_speed(plan)) is None:
        return []
    own, cards = (
        Layout(plan, estimate),
        [Card(plan.stages[it.stage].target, it.memory) for it in plan.devices],
    )
    others = Chooser(replace(plan.config, limits=dict(plan.limits)), plan.outline).layouts(cards)
    return [own, *{it.name: it for it in others if not it.excess and it.name != own.name}.values()]


def render_page(plan: Plan) -> str:
    import jinja2  # a plan without a page does not pay for it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"bytes": format_bytes, "numbers": weight_groups.spell_numbers}
    return environment.get_template("page.html.jinja").render(
        plan=plan,
        mark=_MARK,
        rows=_rows(plan),
        layouts=_layouts(plan),
        answer_tokens=ANSWER_TOKENS,
        traffic=estimate_traffic(plan),
        scale=max(1, *(max(device.peak_bytes, device.memory or 0) for device in plan.devices)),
        excess=excess,
        groups=weight_groups,
    )


def is_page(text: str) -> bool:
    return _MARK in text
