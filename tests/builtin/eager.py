"""Runs a built-in model in eager torch on a checkpoint's weights, as the runtime would drive it."""

import numpy as np
import torch

from sharding.frontends.builtin.build import build_model
from sharding.frontends.builtin.settings import read_settings
from sharding.ir.batch import Batch
from sharding.ir.paging import PAGE_SIZE, pages_for
from sharding.theta import load_theta
from tests.support.checkpoints import reference_hidden_state, reference_logits
from tests.support.plans import outline_of
from tests.support.stepping import flat_tensors

TOKENS = [[(7 * i * i + 13 * row + i) % 101 for i in range(37)] for row in range(2)]
ROWS = [TOKENS[0], TOKENS[1][:33]]
# One token, chunks that cross a page and the windows, then decoding until after the shorter row has ended.
STEPS = [1, 18, 12, 1, 3, 1, 1]
ENCODER_INPUTS = {
    "input_ids": [row[:9] for row in TOKENS],
    "attention_mask": [[1] * 9, [1] * 4 + [0] * 5],
    "token_type_ids": [[0] * 5 + [1] * 4, [0] * 9],
}


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def load_model(folder, dtype=torch.float32):
    theta = load_theta(folder)
    settings = read_settings(theta.config)
    model = build_model(settings)
    state = {
        weight.name: torch.from_numpy(weight.tensor.read().astype(np.float32)).to(dtype)
        for weight in outline_of(theta).weights
    }
    model.load_state_dict(state, assign=True)
    return model, settings


def stepped_logits(folder, rows, steps, dtype=torch.float32):
    """Feed rows of unequal length, `steps[i]` tokens at a time. Yields (row, position, logits) after each."""
    model, settings = load_model(folder, dtype)
    pages = pages_for(max(map(len, rows)))
    page_table = torch.arange(len(rows) * pages, dtype=torch.int32).flip(0).view(len(rows), pages)
    shape = (len(rows) * pages, 2, settings.kv_heads, PAGE_SIZE, settings.head_dim)
    caches = [torch.full(shape, torch.nan, dtype=dtype)] * settings.layers
    start = np.zeros(len(rows), int)
    for step in steps:
        count = np.minimum(step, [len(row) for row in rows] - start)
        (going,) = count.nonzero()
        given = {"wanted": count[going].cumsum() - 1, "total": np.repeat([len(row) for row in rows], count)}
        inputs = flat_tensors(
            [rows[it] for it in going], start[going], count[going], page_table[going].numpy(), **given
        )
        logits, caches = model(Batch.among(inputs), caches)
        start += count
        yield from zip(going.tolist(), (start[going] - 1).tolist(), logits, strict=True)


def encode(folder, dtype=torch.float32):
    inputs = {name: int32(values) for name, values in ENCODER_INPUTS.items()}
    return load_model(folder, dtype)[0](**inputs)["last_hidden_state"]


def results_and_reference(folder, dtype=torch.float32):
    """What the model computes from the standard inputs, and what transformers does."""
    if read_settings(load_theta(folder).config).kind == "encoder":
        return encode(folder, dtype), reference_hidden_state(folder, **ENCODER_INPUTS)
    rows, positions, logits = zip(*stepped_logits(folder, ROWS, STEPS, dtype), strict=True)
    return torch.stack(logits), reference_logits(folder, TOKENS)[rows, positions]


def assert_matches_transformers(folder):
    results, reference = results_and_reference(folder)
    torch.testing.assert_close(results, reference, atol=1e-4, rtol=0)
    return results
