"""A plan as one HTML page that needs nothing outside itself."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from sharding.config.memory import format_bytes
from sharding.plan.budget import excess
from sharding.plan.candidates import Card
from sharding.plan.choosing import Chooser
from sharding.plan.estimates import estimate_speed
from sharding.plan.links import hosts_of
from sharding.plan.ranking import ANSWER_TOKENS, Layout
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
    for stage in plan.groups:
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
    """The plan's own, and then the others that fit the same devices in as many replicas."""
    if (estimate := estimate_speed(plan)) is None:
        return []
    own = Layout(plan, estimate)
    cards = [
        Card(plan.group_of(it).target, it.memory, plan.group_of(it).spec.hardware) for it in plan.all_devices
    ]
    others = Chooser(replace(plan.config, limits=dict(plan.limits)), plan.outline).layouts(cards)
    alike = (it for it in others if it.plan.config.replicas == plan.config.replicas)
    return [own, *{it.name: it for it in alike if not it.excess and it.name != own.name}.values()]


def _replicas(plan: Plan) -> list[list[int]]:
    """The devices of each."""
    devices = plan.all_devices
    return [[it.id for it in devices if it.replica == replica] for replica in range(plan.config.replicas)]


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
    hosts = hosts_of(plan)
    return environment.get_template("page.html.jinja").render(
        plan=plan,
        mark=_MARK,
        rows=_rows(plan),
        layouts=_layouts(plan),
        answer_tokens=ANSWER_TOKENS,
        traffic=estimate_traffic(plan),
        scale=max(1, *(max(device.peak_bytes, device.memory or 0) for device in plan.devices)),
        excess=excess,
        hosts=hosts if len(set(hosts.values())) > 1 else None,
        replicas=_replicas(plan),
        groups=weight_groups,
    )


def is_page(text: str) -> bool:
    return _MARK in text
