"""`init`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sharding.errors import CheckError, InputError

from .collection import no_garbage_collection
from .planning import FILE, load_weights
from .terminal import err, warn

if TYPE_CHECKING:
    from sharding.config import Config
    from sharding.frontends.protocol import FrontEnd
    from sharding.ir.outline import Outline
    from sharding.plan import Plan
    from sharding.plan.ranking import Goal
    from sharding.targets import Target
    from sharding.theta import Theta

    Choice = tuple[Plan, str, str]  # with the layout's name, and why it won

LAYOUTS_SHOWN = 5
_COUNT = click.IntRange(1, 2**31 - 1)


def _rate(_context: click.Context, _: click.Parameter, text: str | None) -> float | None:
    from sharding.config.scalars import parse_rate

    if text is not None and not (text.strip()[-1:].isalpha() and parse_rate(text)):
        raise click.BadParameter(f"`{text}` is not a rate such as 1Gb/s or 25GB/s")
    return parse_rate(text) if text else None


@click.command()
@click.argument("weights", type=click.Path())
@click.option("--devices", type=click.IntRange(1), metavar="N", help="Else the fewest that fit.")
@click.option("--tensor", type=_COUNT, metavar="T", help="Devices in a stage; else it is chosen.")
@click.option("--memory", metavar="SIZE[,SIZE...]", help="One budget for every device, or one for each.")
@click.option(
    "--target", metavar="T[,T...]", help="One for every device, or one for each. A card brings its memory."
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"], False),
    help="[default: bfloat16 where it is faster]",
)
@click.option(
    "--batch",
    type=_COUNT,
    metavar="B",
    help="The most rows at a time.  [default: 4, or chosen for throughput]",
)
@click.option("--context", type=_COUNT, metavar="C", help="The most tokens in a row.")
@click.option("--cache-tokens", type=_COUNT, metavar="N", help="The cache, as one pool for all rows.")
@click.option("--prompt-tokens", type=_COUNT, metavar="N", help="A usual prompt's length, for the estimates.")
@click.option("--network", callback=_rate, metavar="RATE", help="Between hosts, such as 1Gb/s.")
@click.option(
    "--per-host",
    type=_COUNT,
    metavar="N",
    help="Devices in a host.  [default: 8 cards; with --network, 1 CPU]",
)
@click.option("--goal", type=click.Choice(["latency", "throughput"], False), help="[default: latency]")
@click.option("-o", "--output", type=FILE, metavar="FILE", help="Write the config here, not on stdout.")
@no_garbage_collection()
def init(
    weights: str,
    devices: int | None,
    tensor: int | None,
    memory: str | None,
    target: str | None,
    dtype: str | None,
    batch: int | None,
    context: int | None,
    cache_tokens: int | None,
    prompt_tokens: int | None,
    network: float | None,
    per_host: int | None,
    goal: Goal | None,
    output: Path | None,
) -> None:
    """Write a config that spreads a model over devices.

    With only --devices, --tensor and --memory, it takes the narrowest stages that fit. With any other option
    it searches layouts for a goal, and quantizes if it must. Exits 1 if nothing fits.

    \b
    Example:
      shardc init hf://HuggingFaceTB/SmolLM2-135M-Instruct --devices 2 --memory 1GiB,512MiB -o plan.yaml
      shardc init hf://HuggingFaceTB/SmolLM2-135M-Instruct --target l4 --batch 64 --goal throughput
    """
    from sharding.config.memory import parse_budgets
    from sharding.frontends import choose_front_end
    from sharding.hardware import Hardware, memory_of
    from sharding.plan.report.config_text import blank_config, draft_config, write_config
    from sharding.runtime.device.cores import own_topology
    from sharding.targets import parse_target

    budgets = [] if memory is None else parse_budgets(memory)
    targets = [parse_target(word) for word in (target or "cpu").split(",")]
    theta, limits = load_weights(weights), {"batch": batch, "context": context, "tokens": cache_tokens}
    if network and not per_host and not any(map(memory_of, targets)):
        per_host = 1
    config = replace(
        blank_config(weights, output),
        target=targets[0],
        dtype=dtype or _fastest_dtype(theta, targets),
        limits={name: limit for name, limit in limits.items() if limit},
        hardware=Hardware(network=network, per_host=per_host),
        prompt_tokens=prompt_tokens,
    )
    front_end = choose_front_end(config, theta)
    if target and targets == [parse_target("cpu")] and not (devices or budgets or network):
        devices = len(own_topology().nodes)
        tensor = tensor or devices
        err.print(f"this machine has {devices} NUMA node{'s' * (devices > 1)}; each gets a rank")
    if devices and not any((target, dtype, *limits.values(), prompt_tokens, network, per_host, goal)):
        chosen, name, reason = _narrowest(front_end, devices, tensor, budgets)
    else:
        search = partial(
            _for_goal,
            devices=devices,
            tensor=tensor,
            budgets=budgets,
            targets=targets,
            goal=goal or "latency",
        )
        chosen, name, reason = _quantized_if_need_be(front_end, search, dtype)
    err.print(f"chose {name}: {reason}")
    for warning in chosen.warnings:
        warn(warning)
    if output:
        write_config(draft_config(chosen, name, reason), output)
        err.print(f"wrote {output}")
    else:
        click.echo(draft_config(chosen, name, reason), nl=False)


def _quantized_if_need_be(
    front_end: FrontEnd, search: Callable[[Config, Outline], Choice], dtype: str | None
) -> Choice:
    from sharding.frontends.quantized_variants import quantized_variants

    try:
        return search(front_end.config, front_end.outline)
    except CheckError as as_stored:
        for config, outline in quantized_variants(front_end):
            with suppress(CheckError):
                choice = search(replace(config, dtype=dtype or "bfloat16"), outline)
                assert config.quantize
                warn(
                    f"nothing fits as stored, so the config has `quantize: {config.quantize.format}`; "
                    f"`shardc verify` reports what that costs. Without it, {as_stored.message}"
                )
                return choice
        raise


def _fastest_dtype(theta: Theta, targets: list[Target]) -> str:
    """A CPU gains from bfloat16 if it multiplies that well, or if it can then multiply integers."""
    from sharding.compiler.iree.flags import resolve_target

    if any(it.kind != "cpu" for it in targets) or any(it.quantization for it in theta.values()):
        return "bfloat16"
    is_stored_so = max(theta.values(), key=lambda it: it.nbytes).dtype.name == "bfloat16"
    pays = is_stored_so and all(resolve_target(it).multiplies_bfloat16 for it in set(targets))
    return "bfloat16" if pays else "float32"


def _narrowest(front_end: FrontEnd, devices: int, tensor: int | None, budgets: list[int]) -> Choice:
    from sharding.frontends.quantized_variants import quantized_variants
    from sharding.plan.budget import fits
    from sharding.plan.search import Search, spell_layout

    from .plan_tables import layouts_table

    search = Search(front_end.config, front_end.outline, devices, tensor, budgets)
    err.print(layouts_table(search.candidates))
    for config, outline in () if any(map(fits, search.candidates)) else quantized_variants(front_end):
        if config.quantize and any(map(fits, Search(config, outline, devices, tensor, budgets).candidates)):
            offer = f"`quantize: {config.quantize.format}`"
            err.print(
                f"note: it fits with {offer}; with `--goal latency`, `init` quantizes as little as it must"
            )
            break
    chosen, reason = search.choose()
    return chosen, spell_layout(chosen), reason


def _for_goal(
    config: Config,
    outline: Outline,
    devices: int | None,
    tensor: int | None,
    budgets: list[int],
    targets: list[Target],
    goal: Goal,
) -> Choice:
    from sharding.config.grammar import MAX_DEVICES
    from sharding.hardware import memory_of
    from sharding.plan.candidates import Card
    from sharding.plan.choosing import Chooser
    from sharding.plan.ranking import ranked, reason_for
    from sharding.plan.report.assumptions import assumptions

    from .speed_tables import ranking_table

    count = devices or max(len(budgets), len(targets))
    if count > MAX_DEVICES:
        raise InputError(f"{count:,} devices are past the limit", hint=f"the limit is {MAX_DEVICES:,}")
    for option, given in (("--memory", len(budgets)), ("--target", len(targets))):
        if given not in (0, 1, count):
            hint = "give one for all of them, or one for each"
            raise InputError(f"{option} has {given} values for {count} devices", hint=hint)
    cards = [
        Card(it, budgets[id % len(budgets)] if budgets else memory_of(it))
        for id, it in enumerate(targets * (count // len(targets)))
    ]
    if not devices and count == 1 and not cards[0].memory:
        hint = "give --devices, or else --memory or a card as --target to find the fewest that fit"
        raise InputError("nothing says how many devices to take", hint=hint)
    chooser = Chooser(
        config, outline, tensor, chooses_batch=goal == "throughput" and "batch" not in config.limits
    )
    more = "add devices or memory"
    if devices and len(set(cards)) == 1:
        more = "leave --devices out to find the fewest that fit"
    found = chooser.layouts(cards) if devices or count > 1 else chooser.fewest(cards[0])
    first, *others = layouts = ranked(found, goal, more)
    best = chooser.with_modest_batch(first)
    for assumed in assumptions(best):
        err.print(f"assuming {assumed}")
    err.print(ranking_table([best, *others][:LAYOUTS_SHOWN]))
    return best.plan, best.name, reason_for(best, goal, len(layouts) == 1)
