"""Each prepared model's logits, against those that transformers gave."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scripts.gpu_check import CONTEXT, COUNTS
from sharding.bundle import open_bundle
from sharding.ir.paging import PoolSizes, pages_for
from sharding.runtime.engine.pipeline import Pipeline, load_pipeline
from sharding.theta import load_theta


def step(
    pipeline: Pipeline, tokens: np.ndarray, start: np.ndarray, table: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """The logits after each row's next `count` tokens."""
    inputs = {"start": start, "count": count, "total": start + count, "slots": np.arange(len(start))}
    inputs["tokens"] = np.take_along_axis(tokens, start[:, None] + np.arange(count.max()), 1)
    inputs["page_table"] = table[:, : pages_for(start.max() + count.max())]
    given = {name: values.astype(np.int32) for name, values in inputs.items()}
    return pipeline.submit("prefill" if count.max() > 1 else "decode", given).result()["logits"]


def largest_error(folder: Path, dtype: str) -> float:
    """As a share of a row's largest logit."""
    expected, counts = np.load(folder / "expected.npz"), np.array(COUNTS)
    table = np.random.default_rng(0).permutation(2 * pages_for(CONTEXT)).reshape(2, -1)
    bundle, theta = open_bundle(folder / dtype / "bundle"), load_theta(folder / "weights")
    with load_pipeline(bundle, theta, {}, PoolSizes(table.size, 2)) as pipeline:
        steps = zip(counts.cumsum(0) - counts, counts, strict=True)
        got = [step(pipeline, expected["tokens"], start, table, count) for start, count in steps]
    return float((np.abs(got - expected["logits"]).max(-1) / np.abs(expected["logits"]).max(-1)).max())


def check(folder: Path, model: str, dtype: str, tolerance: float) -> Iterator[dict]:
    error = largest_error(folder / model, dtype)
    yield {"error": error, "tolerance": tolerance, "is_right": error <= tolerance}
