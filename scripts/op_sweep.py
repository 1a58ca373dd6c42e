"""Which of torch's operators shardc gets right."""

import multiprocessing
import os
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import torch

from tests.support.op_samples import CLAIMED, cases_of, faults

OPS_PER_MODULE = 8


def try_ops(count: int, compiles_splits: bool, ops: list[str]) -> tuple[int, list[tuple[str, str, str]]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = [case for op in ops for case in cases_of(op, count)]
    with tempfile.TemporaryDirectory(prefix="shardc-ops-") as scratch:
        found = {case: rest for case, *rest in faults(Path(scratch), cases, 1)} if cases else {}
        if right := [case for case in cases if case not in found]:
            split = faults(Path(scratch), right, 2, compiles_splits)
            found |= {case: (result, f"when split, {remark}") for case, result, remark in split}
    return len(cases), [(str(case), *rest) for case, rest in found.items()]


@click.command()
@click.argument("ops", nargs=-1)
@click.option("--samples", default=3, show_default=True, help="Float samples of each operator.")
@click.option("--quick", is_flag=True, help="Run the split graphs in torch, and compile only the whole ones.")
@click.option("--jobs", default=os.cpu_count(), show_default=True)
def main(ops: tuple[str, ...], samples: int, quick: bool, jobs: int) -> None:
    """Run OpInfo samples of OPS, or of all that shardc claims, whole and split over two ranks.

    Exits 1 if a result is wrong, or an operator fails in any way but a refusal at its line.
    """
    names = list(ops or CLAIMED)
    batches = [names[at : at + OPS_PER_MODULE] for at in range(0, len(names), OPS_PER_MODULE)]
    counts = defaultdict(int)
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        for tried, found in pool.imap_unordered(partial(try_ops, samples, not quick), batches):
            counts["right"] += tried - len(found)
            for case, result, remark in found:
                counts[result] += 1
                click.echo(f"{case}: {result}: {remark}")
    click.echo(
        f"{len(names)} operators; cases: " + ", ".join(f"{count} {it}" for it, count in counts.items())
    )
    raise SystemExit(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    main(prog_name="scripts/check-ops")
