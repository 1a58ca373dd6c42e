"""Drives a decoder's bundle as a server would, and holds each step's logits against transformers'."""

import numpy as np
import torch

from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.batch import CHOICE_TYPES
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline
from tests.support.running import prompts_of

# How many tokens each of two rows takes in each call: unequal chunks that cross a page, then single steps.
COUNTS = [(5, 1), (14, 3), (1, 1), (9, 15), (1, 6), (49, 30), (1, 1)]
PAGE_TABLE = np.array([[5, 0, 3, 9, 6, 11], [1, 4, 2, 8, 10, 7]], np.int32)
SLOTS = np.array([1, 0], np.int32)


def flat_inputs(rows, start, count, page_table, **given):
    """Those of a `step` over these tokens of each row. Unless `given` says otherwise, it keeps all logits."""
    start, count, rows = np.asarray(start), np.asarray(count), [np.asarray(row) for row in rows]
    spans = list(map(slice, start, start + count))
    inputs = {
        "tokens": np.concatenate([row[span] for row, span in zip(rows, spans, strict=True)]),
        "positions": np.r_[tuple(spans)],
        "offsets": count.cumsum() - count,
        "start": start,
        "count": count,
        "total": (start + count).repeat(count),
        "page_table": page_table,
        "wanted": np.arange(count.sum()),
    } | given
    outputs = len(inputs["wanted"])
    usual = {"top_p": 1, "targets": -1, "kept": np.arange(outputs)}
    inputs = {name: np.array(it, np.int32) for name, it in inputs.items()}
    for name, (dtype, shape) in CHOICE_TYPES.items():
        value = np.array(given.get(name, usual.get(name, 0)), dtype)
        inputs[name] = value if name == "kept" else np.broadcast_to(value, (outputs, *shape[1:])).copy()
    return inputs


def flat_tensors(*arguments, **given):
    return {name: torch.from_numpy(it) for name, it in flat_inputs(*arguments, **given).items()}


def by_step(pipeline, tokens, start, count):
    """The logits after every token, and the row and position of each."""
    inputs = flat_inputs(tokens, start, count, PAGE_TABLE, slots=SLOTS)
    return pipeline.submit("step", inputs).result()["logits"], np.repeat([0, 1], count), inputs["positions"]


def padded(pipeline, tokens, start, count):
    taken = np.take_along_axis(tokens, start[:, None] + np.arange(count.max()), 1)
    inputs = {"tokens": taken, "start": start, "count": count, "total": start + count}
    inputs |= {"page_table": PAGE_TABLE, "slots": SLOTS}
    logits = pipeline.submit("prefill" if count.max() > 1 else "decode", inputs).result()["logits"]
    return logits, [0, 1], start + count - 1


@torch.no_grad()
def largest_error(folder, model):
    """As a share of a token's largest logit. The second round reuses the first one's pages and slots."""
    bundle, errors = open_bundle(folder), []
    rows = prompts_of(*[96] * 4)
    with load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes(PAGE_TABLE.size, 2)) as pipeline:
        for call, tokens in ((padded, np.array(rows[:2], np.int32)), (by_step, np.array(rows[2:], np.int32))):
            wanted = model(input_ids=torch.tensor(tokens).long(), use_cache=False).logits.numpy()
            start = np.zeros(2, np.int32)
            for count in np.array(COUNTS, np.int32):
                got, *where = call(pipeline, tokens, start, count)
                start, right = start + count, wanted[tuple(where)]
                errors.extend(np.abs(got - right).max(1) / np.abs(right).max(1))
    return float(np.nan_to_num(errors, nan=np.inf).max())
