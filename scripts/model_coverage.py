"""Which of transformers' causal models shardc gets right."""

import json
import multiprocessing
import os
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import torch
import transformers

from sharding.frontends.transformers.loading.library import CAUSAL_TYPES, IMAGE_TEXT_TYPES
from tests.support.cli import shardc
from tests.support.stepping import largest_error
from tests.support.tiny_models import write_tiny

TOLERANCE = 1e-3
RIGHT, REFUSED, NOT_TRIED, FAILED = "right", "refused", "not tried", "FAILED"


def try_type(model_type: str, pipeline: int = 2, tensor: int = 2) -> tuple[str, str, str]:
    """The type, its result and a remark."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="shardc-coverage-") as scratch:
        folder = Path(scratch)
        try:
            model = write_tiny(folder / "model", model_type)
            model(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
        except Exception as error:  # each config has its own ideas of which sizes fit together
            return model_type, NOT_TRIED, type(error).__name__
        layout = {
            "weights": "model",
            "implementation": "transformers",
            "parallel": {"pipeline": pipeline, "tensor": tensor},
        }
        (folder / "plan.yaml").write_text(json.dumps(layout))
        result = shardc("export", folder / "plan.yaml", "-o", folder / "bundle", "--json", "--jobs", 1)
        report = json.loads(result.stdout)
        if result.exit_code:
            return model_type, REFUSED if result.exit_code == 2 else FAILED, report["error"]["message"]
        error = largest_error(folder / "bundle", model)
        gathers = "; gathers" * any("gather" in warning for warning in report["warnings"])
        return model_type, RIGHT if error <= TOLERANCE else FAILED, f"off by {error:.0e}{gathers}"


@click.command()
@click.argument("types", nargs=-1)
@click.option("--pipeline", default=2, show_default=True)
@click.option("--tensor", default=2, show_default=True)
def main(types: tuple[str, ...], pipeline: int, tensor: int) -> None:
    """Export a tiny random model of each of TYPES, or of every causal and image-text type.

    Chunked prefill and cached decoding, of rows of unequal length, are compared with transformers. Exits 1 if
    a model is wrong, or fails in any way but a refusal.
    """
    results, one = defaultdict(dict), partial(try_type, pipeline=pipeline, tensor=tensor)
    with multiprocessing.get_context("spawn").Pool(os.cpu_count(), maxtasksperchild=25) as pool:
        for model_type, result, remark in pool.imap_unordered(
            one, types or sorted({*CAUSAL_TYPES, *IMAGE_TEXT_TYPES})
        ):
            click.echo(f"{model_type}: {result}: {remark}", err=True)
            results[result][model_type] = remark
    click.echo(f"| `model_type` | with transformers {transformers.__version__} |\n|---|---|")
    for result, remark in ((RIGHT, "Right"), (NOT_TRIED, "Not tried: no tiny model could be made")):
        if results[result]:
            click.echo(f"| {', '.join(sorted(results[result]))} | {remark} ({len(results[result])}) |")
    for result in (REFUSED, FAILED):
        by_cause = defaultdict(list)
        for model_type, remark in sorted(results[result].items()):
            by_cause[remark.partition("`: ")[2] or remark].append(model_type)
        for cause, names in by_cause.items():
            click.echo(f"| {', '.join(names)} | {result.capitalize()}: {cause} |")
    raise SystemExit(bool(results[FAILED]))


if __name__ == "__main__":
    main(prog_name="scripts/coverage")
