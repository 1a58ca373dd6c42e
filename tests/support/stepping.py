"""Drives a decoder's bundle as a server would, and holds each step's logits against transformers'."""

import numpy as np
import torch

from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline
from tests.support.running import prompts_of

# How many tokens each of two rows takes in each call: unequal chunks that cross a page, then single steps.
COUNTS = [(5, 1), (14, 3), (1, 1), (9, 15), (1, 1), (1, 1)]
PAGE_TABLE = np.array([[5, 0, 3], [1, 4, 2]], np.int32)


@torch.no_grad()
def largest_error(folder, model):
    """As a share of a step's largest logit. The second round reuses the first one's pages and slots."""
    bundle, errors = open_bundle(folder), []
    rows = prompts_of(40, 40, 40, 40)
    with load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes(PAGE_TABLE.size, 2)) as pipeline:
        for tokens in (np.array(rows[:2], np.int32), np.array(rows[2:], np.int32)):
            wanted, start = (
                model(input_ids=torch.tensor(tokens).long(), use_cache=False).logits,
                np.zeros(2, np.int32),
            )
            for count in np.array(COUNTS, np.int32):
                taken = np.take_along_axis(tokens, start[:, None] + np.arange(count.max()), 1)
                inputs = {"tokens": taken, "start": start, "count": count, "total": start + count}
                inputs |= {"page_table": PAGE_TABLE, "slots": np.array([1, 0], np.int32)}
                got = pipeline.submit("prefill" if count.max() > 1 else "decode", inputs).result()["logits"]
                start = start + count
                right = wanted[[0, 1], torch.tensor(start - 1).long()].numpy()
                errors.append(np.abs(got - right).max(1) / np.abs(right).max(1))
    return float(np.nan_to_num(errors, nan=np.inf).max())
