"""The commands that need only headers: inspect, plan and schema."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .collection import no_garbage_collection
from .terminal import allow_code_option, json_option, out, print_json, warn

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sharding.plan import Plan
    from sharding.theta import Theta

FILE = click.Path(path_type=Path)
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override the config: parallel.tensor=4. Repeats.",
)


# The library is imported where it is used, so that `--help` answers at once.
def plan_table(plan: Plan) -> RenderableType:
    from . import plan_tables

    return plan_tables.plan_table(plan)


def plan_document(plan: Plan) -> dict[str, object]:
    from sharding.plan.report import json_document

    return json_document.plan_document(plan)


def load_weights(weights: str) -> Theta:
    from sharding.theta import load_theta

    theta = load_theta(weights)
    for warning in theta.checkpoint.warnings:
        warn(warning)
    return theta


@click.command()
@click.argument("weights", type=click.Path())
@json_option
@no_garbage_collection()
def inspect(weights: str, as_json: bool) -> None:
    """List a checkpoint's tensors, from its headers, or describe a bundle.

    WEIGHTS is a folder, a .safetensors file, an index or hf://ORG/NAME[@REVISION].

    \b
    Example:
      shardc inspect hf://HuggingFaceTB/SmolLM2-135M-Instruct
      shardc inspect bundle
    """
    from sharding.bundle import open_bundle
    from sharding.bundle.reading import holds_bundle
    from sharding.frontends.inventory import take_inventory
    from sharding.theta.checkpoint import open_source

    from .plan_tables import inventory_table

    source, entry = open_source(weights)
    if entry is None and holds_bundle(source):
        from .publishing import print_bundle

        print_bundle(open_bundle(source.location), as_json)
        return
    inventory = take_inventory(load_weights(weights))
    if as_json:
        print_json(inventory.document())
    else:
        out.print(inventory_table(inventory))
    if refusal := inventory.refusal:
        warn(f"shardc has no model for these weights: {refusal.message}")


@click.command()
@click.argument("config", type=FILE)
@click.option("--html", type=FILE, metavar="FILE", help="Draw the plan as one self-contained page.")
@click.option("--lock", type=FILE, metavar="FILE", help="Record the plan, to keep in a repository.")
@click.option("--check", type=FILE, metavar="FILE", help="Exit 1 if the plan differs from this lock.")
@click.option("--explain", metavar="KEY", help="Show how a weight is cut, and which rule decided that.")
@set_option
@allow_code_option
@json_option
@no_garbage_collection()
def plan(
    config: Path,
    html: Path | None,
    lock: Path | None,
    check: Path | None,
    explain: str | None,
    settings: tuple[str, ...],
    allow_code: bool,
    as_json: bool,
) -> None:
    """Show what each device will hold.

    It reads only headers and compiles nothing. Exits 1 if a device is over its `memory`.

    \b
    Example:
      shardc plan plan.yaml --html plan.html --lock plan.lock
      shardc plan plan.yaml --explain model.layers.0.self_attn.k_proj.weight
    """
    from sharding.export.prepare import prepare
    from sharding.plan import check_budget
    from sharding.plan.report.explain import find_weight
    from sharding.plan.report.json_document import weight_document
    from sharding.plan.report.lock import check_unchanged, compare, make_lock, read_lock
    from sharding.plan.report.outputs import write_outputs

    from .plan_tables import changes_table, weight_table

    locked = read_lock(check) if check else None
    prepared = prepare(config, allow_code=allow_code, settings=settings)
    planned = prepared.plan
    found = [] if explain is None else find_weight(planned, explain)
    changes = [] if locked is None else compare(locked, make_lock(planned))
    for warning in (*prepared.theta.checkpoint.warnings, *planned.warnings):
        warn(warning)
    write_outputs(planned, html, lock, check)
    if as_json:
        document = plan_document(planned)
        if found:
            document["explain"] = [weight_document(planned, stage, kind) for stage, kind in found]
        if check:
            document["changes"] = [asdict(change) for change in changes]
        print_json(document)
    else:
        out.print(weight_table(planned, found) if found else plan_table(planned))
        if changes:
            out.print(changes_table(changes))
    check_budget(planned)
    if check:
        check_unchanged(changes, check)


@click.command()
def schema() -> None:
    """Print the JSON Schema of a config, for editors.

    \b
    Example:
      shardc schema > shardc.schema.json
    """
    from sharding.config.grammar import config_schema

    print_json(config_schema())
