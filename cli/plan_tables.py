"""Plans and checkpoints as tables."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from rich.console import Group, RenderableType
from rich.text import Text

from sharding.config.memory import format_bytes
from sharding.config.stage_checks import spell_range
from sharding.frontends.inventory import Inventory
from sharding.plan.budget import excess, fullest
from sharding.plan.estimates import estimate_speed
from sharding.plan.report import weight_groups
from sharding.plan.report.lock import Change
from sharding.plan.report.weight_groups import WeightGroup, spell_numbers
from sharding.plan.search import spell_layout
from sharding.plan.traffic import estimate_traffic, total_bytes
from sharding.plan.types import Device, Plan, Stage
from sharding.theta.placement import Split

from .speed_tables import estimate_table
from .terminal import plain_table

CHANGES_SHOWN = 24


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _budget(device: Device) -> Text:
    if device.memory is None:
        return Text()
    if excess(device):
        return Text(f"{format_bytes(excess(device))} over {format_bytes(device.memory)}", "bold red")
    return Text(f"{device.total_bytes / device.memory:.0%} of {format_bytes(device.memory)}")


def plan_table(plan: Plan) -> RenderableType:
    budgets = ["budget"] * any(device.memory for device in plan.devices)
    figures = ["weights", "cache", "total", *budgets, "activations"]
    has_snapshots = any(device.snapshot_bytes for device in plan.devices)
    if has_snapshots:
        figures.append("snapshots")
    table = plain_table(["stage", "layers", "target", "device", *figures], ["device", *figures])
    for stage in plan.groups:
        for device in stage.devices:
            layers = "experts" if stage.holds_experts else spell_range(stage.layers)
            about = [str(stage.index), layers, str(stage.target)]
            sizes = map(format_bytes, (device.weight_bytes, device.cache_bytes, device.total_bytes))
            cells = [*([""] * len(about) if device.rank else about), str(device.id), *sizes]
            beside = [device.activation_bytes, device.snapshot_bytes][: 1 + has_snapshots]
            table.add_row(*cells, *[_budget(device)] * len(budgets), *map(format_bytes, beside))
    limits = ", ".join(f"{name} {limit}" for name, limit in plan.config_limits.items())
    parts = ", ".join(f"{name} {spell_range(layers)}" for name, layers in plan.outline.parts.items())
    title = (
        f"{plan.outline.family}: {_count(plan.outline.layers, 'layer')} "
        f"{f'({parts}) ' if plan.outline.encoder else ''}"
        f"in {_count(len(plan.stages), 'stage')} "
        f"on {_count(len(plan.devices), 'device')}"
        f"{f', in {plan.config.replicas} replicas' if plan.config.replicas > 1 else ''}; "
        f"{plan.config.dtype}; {limits}"
    )
    estimate = estimate_speed(plan)
    return Group(Text(title, "bold"), table, *([Text(), estimate_table(estimate)] if estimate else []))


def weight_table(plan: Plan, found: Sequence[tuple[Stage, WeightGroup]]) -> RenderableType:
    blocks = [block for stage, kind in found for block in (Text(), _weight_block(plan, stage, kind))]
    return Group(*blocks[1:])


def _weight_block(plan: Plan, stage: Stage, kind: WeightGroup) -> RenderableType:
    placed, sharded = kind.example, kind.example.sharded
    many = len(kind.layers) > 1
    name = (
        f"{kind.pattern} in layers {weight_groups.spell_numbers(kind.layers)}" if many else placed.weight.name
    )
    origin, remark = weight_groups.spell_origin(placed, plan.config), weight_groups.remark(placed)
    table = plain_table(["device", "indices", "bytes"], ["device", "bytes"])
    for rank, device in enumerate(sharded.devices):
        ranges = sharded.placement.ranges[rank] if isinstance(sharded.placement, Split) else ()
        table.add_row(
            str(device), weight_groups.spell_ranges(ranges) or "all", format_bytes(sharded.shard_nbytes(rank))
        )
    return Group(
        Text.assemble((name, "bold"), f": {weight_groups.spell_shape(placed.weight)}"),
        Text(f"{stage.name}: {weight_groups.spell_placement(placed)}" + f" ({remark})" * bool(remark)),
        Text(f"rule: {weight_groups.spell_rule(placed)}" + f" ({origin})" * bool(origin)),
        table,
    )


def changes_table(changes: Sequence[Change]) -> RenderableType:
    """Sections that changed alike, as devices do, stand together."""
    alike: dict[tuple[str, tuple[tuple[str, object, object], ...]], list[str]] = defaultdict(list)
    for section, group in groupby(changes, key=lambda change: change.section):
        kind = re.sub("[0-9]+", "{}", section)
        alike[kind, tuple((it.fact, it.locked, it.planned) for it in group)].append(section)
    lines = []
    for (kind, facts), sections in alike.items():
        numbers = [int(it) for section in sections for it in re.findall("[0-9]+", section)]
        lines.append(Text(kind.replace("{}", spell_numbers(numbers)), "bold"))
        for fact, locked, planned in facts:
            for sign, value, style in (("-", locked, "red"), ("+", planned, "green")):
                if value is not None:
                    lines.append(Text(f"{sign} {fact}: {value}", style))
    more = len(lines) - CHANGES_SHOWN
    return Group(
        Text(), *lines[:CHANGES_SHOWN], *[Text(f"and {more} more lines; --json has all", "dim")] * (more > 0)
    )


def layouts_table(plans: Sequence[Plan]) -> RenderableType:
    figures = ["fullest device", "traffic per token", *["budget"] * bool(plans[0].devices[0].memory)]
    table = plain_table(["pipeline x tensor", *figures], figures)
    for plan in plans:
        device = fullest(plan)
        sizes = map(format_bytes, (device.total_bytes, total_bytes(estimate_traffic(plan) or [])))
        table.add_row(spell_layout(plan), *sizes, *[_budget(device)] * bool(device.memory))
    return table


def inventory_table(inventory: Inventory) -> RenderableType:
    unused = set(inventory.unused)
    table = plain_table(["key", "count", "dtype", "shape", "bytes", *[""] * bool(unused)], ["count", "bytes"])
    for key, tensors in inventory.groups():
        first, size = tensors[0], format_bytes(sum(tensor.nbytes for tensor in tensors))
        cells = [key, str(len(tensors)), weight_groups.spell_type(first), str(list(first.shape)), size]
        table.add_row(*cells, *["unused"] * (first.name in unused))
    theta = inventory.theta
    lines = [
        f"{_count(len(theta), 'tensor')} in {_count(len(theta.checkpoint.files), 'file')}: "
        f"{_count(inventory.parameters, 'parameter')}, {format_bytes(inventory.nbytes)}"
    ]
    if outline := inventory.outline:
        sizes = ", ".join(f"{name} {size}" for name, size in outline.sizes.items())
        lines.append(f"{outline.family}: {_count(outline.layers, 'layer')}; {sizes}")
    return Group(table, *(Text(line, "bold") for line in lines))
