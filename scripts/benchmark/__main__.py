"""The benchmark's command line."""

import platform
import tempfile
from pathlib import Path

import click

from sharding.targets import host_features

from . import (
    deriving,
    largest,
    layers,
    openvino_rows,
    planning,
    release,
    rows,
    scaling,
    serving,
    several_parts,
    speculation,
    speed,
    step,
)
from .measuring import CORES, MeasurementError, execute, say
from .workbench import SHARDC, Workbench

COMPARISONS = {
    name: it
    for module in (
        rows,
        largest,
        speed,
        scaling,
        openvino_rows,
        layers,
        several_parts,
        serving,
        step,
        speculation,
        deriving,
        planning,
        release,
    )
    for name, it in module.COMPARISONS.items()
}


@click.command(epilog=f"NAMES: {', '.join(COMPARISONS)}")
@click.argument("names", nargs=-1, type=click.Choice(list(COMPARISONS)), metavar="[NAMES]...")
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1), help="Runs of each subject.")
def main(names: tuple[str, ...], repeats: int) -> None:
    """Measure the named comparisons, or all, and print a Markdown table of medians with their ranges.

    The model is SmolLM2-135M-Instruct unless a row names another. Use a quiet machine. The first run installs
    llama.cpp, OpenVINO and sharktank under the user's cache folder, in shardc-bench.
    """
    versions = ", ".join(execute(SHARDC, "--version").stdout.splitlines())
    click.echo(f"{CORES} {platform.machine()} cores ({' '.join(sorted(host_features()))}); {versions}.\n")
    click.echo("| what | measured | against | ratio | goal |\n|---|---|---|---|---|")
    failed = []
    with tempfile.TemporaryDirectory(prefix="shardc-bench-") as scratch:
        bench = Workbench(Path(scratch), repeats)
        for name in names or COMPARISONS:
            say(f"measuring {name}")
            try:
                for row in COMPARISONS[name](bench):
                    click.echo(f"| {' | '.join(row.cells())} |")
            except MeasurementError as error:
                say(str(error))
                failed.append(name)
    if failed:
        raise click.ClickException(f"could not measure {', '.join(failed)}")


main(prog_name="scripts/bench")
