"""`bench`."""

from dataclasses import asdict
from pathlib import Path

import click

from .running import bundle_argument, device_option, draft_tokens_option, speculate_option, weights_option
from .terminal import json_option, out, print_json, progress, warn


@click.command()
@bundle_argument
@speculate_option
@draft_tokens_option
@weights_option
@device_option
@json_option
def bench(
    folder: Path,
    speculate: str | None,
    draft_tokens: int | None,
    weights: str | None,
    devices: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure a decoder's speed, and show it beside the plan's estimate.

    \b
    Example:
      shardc bench bundle
    """
    from sharding.bundle import open_bundle
    from sharding.runtime.bench import measure
    from sharding.runtime.hosting import Setup

    from .speed_tables import bench_table

    if result := measure(
        Setup(open_bundle(folder), weights, devices, progress, warn, speculate, draft_tokens)
    ):
        measured, estimate = result
        if as_json:
            print_json({"measured": asdict(measured), "estimate": estimate and asdict(estimate)})
        else:
            out.print(bench_table(measured, estimate))
            if measured.drafted_tokens:
                out.print(f"{measured.accepted_tokens} of {measured.drafted_tokens} drafts accepted")
