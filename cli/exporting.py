"""`export`, `upgrade` and `verify`."""

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .collection import no_garbage_collection
from .failures import WANTS_JSON
from .planning import plan_document, plan_table, set_option
from .running import adapter_option, bundle_argument, device_option, weights_option
from .terminal import allow_code_option, err, json_option, out, print_json, progress, warn

if TYPE_CHECKING:
    from sharding.export.exporting import Exported

jobs_option = click.option(
    "--jobs",
    type=click.IntRange(1),
    default=lambda: min(os.cpu_count() or 1, 8),
    metavar="N",
    help="Compilers at once.  [default: the cores, up to 8]",
)


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The bundle."
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write the compile cache.")
@jobs_option
@click.option("--emit-mlir", is_flag=True, help="Also write each device's MLIR.")
@set_option
@allow_code_option
@json_option
@no_garbage_collection()
def export(
    config: Path,
    output: Path,
    no_cache: bool,
    jobs: int,
    emit_mlir: bool,
    settings: tuple[str, ...],
    allow_code: bool,
    as_json: bool,
) -> None:
    """Compile one IREE module per device. The weights are neither read nor copied.

    \b
    Example:
      shardc export plan.yaml -o bundle
    """
    began = time.perf_counter()
    from sharding.export import exporting
    from sharding.export.modules import Options
    from sharding.export.prepare import prepare

    prepared = prepare(config, allow_code, not no_cache, settings)
    plan = prepared.plan
    for warning in (*prepared.theta.checkpoint.warnings, *plan.warnings):
        warn(warning)
    if not as_json:
        out.print(plan_table(plan))
    options = Options(jobs, not no_cache, emit_mlir)
    with progress() as report:
        done = exporting.export(prepared, output, options, report)
    _print_notes(done)
    if as_json:
        summary = {"compiled": done.compiled, "collectives": done.collectives}
        print_json(plan_document(plan) | summary | {"warnings": [*plan.warnings, *done.warnings]})
        return
    for index, counts in enumerate(done.collectives):
        listed = ", ".join(f"{count} {name}" for name, count in counts.items())
        out.print(f"stage {index}: {f'{listed} per call' if counts else 'no collectives'}")
    devices = len(plan.devices)
    seconds = time.perf_counter() - began
    modules = f"{devices} module{'s' * (devices > 1)}"
    out.print(f"wrote {modules} to {output} in {seconds:.1f} s ({done.compiled} compiled)")


def _print_notes(done: "Exported") -> None:
    for warning in done.warnings:
        warn(warning)
    if done.for_this_cpu:
        err.print("note: built for this machine's CPU; `target: cpu:NAME` pins one (see `shardc targets`)")


@click.command()
@bundle_argument
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="DIR2", help="The new bundle."
)
@weights_option
@jobs_option
@allow_code_option
@no_garbage_collection()
def upgrade(folder: Path, output: Path, weights: str | None, jobs: int, allow_code: bool) -> None:
    """Compile a bundle again for this IREE, with the same placements. It needs no config.

    \b
    Example:
      shardc upgrade bundle -o upgraded
    """
    from sharding.bundle import open_bundle
    from sharding.export.modules import Options
    from sharding.export.upgrade import upgrade as upgrade_bundle

    with progress() as report:
        done = upgrade_bundle(open_bundle(folder), output, weights, allow_code, Options(jobs), report)
    _print_notes(done)
    out.print(f"upgraded {folder} into {output} ({done.compiled} compiled)")


@click.command()
@bundle_argument
@click.option(
    "--reference",
    metavar="torch|transformers|FILE",
    help="The unsharded model on the weights as shardc reads them, or as transformers loads it, or a record "
    "of either.  [default: the record that the bundle holds, else torch]",
)
@click.option(
    "--record",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Save the reference's inputs and results, for `pack --reference`.",
)
@click.option(
    "--inputs",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Real samples in place of random ones: safetensors with a decoder's `input_ids`, or inputs.",
)
@weights_option
@adapter_option
@device_option
@allow_code_option
@json_option
def verify(
    folder: Path,
    reference: str | None,
    record: Path | None,
    inputs: Path | None,
    weights: str | None,
    adapter: str | None,
    devices: tuple[str, ...],
    allow_code: bool,
    as_json: bool,
) -> None:
    """Compare a bundle with the unsharded model, stage by stage. Exits 1 if they differ.

    \b
    Example:
      shardc verify bundle --reference transformers
      shardc verify bundle --record bundle.record
      torchrun --nproc-per-node 4 --no-python shardc verify packed
    """
    from rich.table import Table

    from sharding.bundle import open_bundle
    from sharding.runtime.distributed.world import LEADER, current_world
    from sharding.runtime.hosting import Setup
    from sharding.verify.compare import Asked, verify_bundle

    if (world := current_world()) and world.process != LEADER:
        click.get_current_context().meta[WANTS_JSON] = False  # stdout is the leader's, also on a failure
    setup = Setup(open_bundle(folder, adapter), weights, devices, progress, warn)
    if (verdict := verify_bundle(setup, Asked(reference, inputs, record, allow_code))) is None:
        return
    if record:
        err.print(f"recorded the reference in {record}")
    if as_json:
        print_json({"ok": verdict.diverged is None if verdict.checks else None, **asdict(verdict)})
    elif verdict.checks:
        table = Table("stage", "layers", "function", "result", "error", "", box=None, header_style="bold")
        for it in verdict.checks:
            row = (it.stage, "{}-{}".format(*it.layers), it.function, it.result, f"{it.error:.1e}")
            table.add_row(*map(str, row), "ok" if it.ok else "DIVERGES")
        out.print(table)
    if verdict.quantization and not as_json:
        out.print(verdict.quantization.describe())
    verdict.require()
    if verdict.checks and not as_json:
        name = f"the record of {verdict.reference}" if verdict.recorded else verdict.reference
        out.print(f"the bundle matches {name} within {verdict.tolerance:g} of each result's largest value")
