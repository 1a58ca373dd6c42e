"""Tokens that modules choose, against the host's draw and against transformers' distribution."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers

from sharding.bundle import open_bundle
from sharding.compiler.kernels import sampling
from sharding.compiler.kernels.interface import Task
from sharding.frontends.fit import open_weights
from sharding.ir.batch import MOST_LISTED, NON_FINITE, Choices
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.padded import chosen_on_host
from sharding.runtime.engine.pipeline import load_pipeline
from sharding.runtime.engine.sampling import Sampler, Sampling
from tests.gpu.single_kernels import compiled
from tests.support.bundles import export, scratch_folder
from tests.support.checkpoints import write_checkpoint
from tests.support.running import prompts_of
from tests.support.stepping import flat_inputs
from tests.support.sweeps import swept

VOCABULARY = 3001
SETTINGS = list(itertools.product([0, 1e-30, 0.6, 1.5], [1, 0.9, 0.3, 1e-30], [0, 0.2], [0, 1, 7, 200]))


def varied_choices(rows):
    random = np.random.default_rng(rows)
    temperature, top_p, min_p, top_k = np.array(SETTINGS * (rows // len(SETTINGS))).T
    return {
        "temperature": np.float32(temperature),
        "top_p": np.float32(top_p),
        "min_p": np.float32(min_p),
        "top_k": np.int32(top_k),
        "seeds": random.integers(-(2**31), 2**31, (rows, 2), np.int32),
        "targets": np.int32(np.where(np.arange(rows) % 11, -1, random.integers(VOCABULARY, size=rows))),
        "listed": random.integers(MOST_LISTED + 1, size=rows, dtype=np.int32),
    }


def assert_chosen_as_on_the_host(got, logits, choices):
    wanted = chosen_on_host(list(logits), Choices(**choices, kept=[]))
    assert list(got["next_tokens"]) == list(wanted.next_tokens)
    finite = wanted.next_tokens != NON_FINITE
    np.testing.assert_allclose(np.maximum(got["logprobs"][finite], -9999), wanted.logprobs[finite], atol=2e-5)
    listed = (np.arange(MOST_LISTED) < choices["listed"][:, None]) & (wanted.top_logprobs > -9999)
    np.testing.assert_allclose(got["top_logprobs"][listed], wanted.top_logprobs[listed], atol=2e-5)
    mine, theirs = (
        np.take_along_axis(logits, np.intp(it), 1) for it in (got["top_tokens"], wanted.top_tokens)
    )
    assert list(mine[listed]) == list(theirs[listed])


def choose(kernels, logits, *others):
    """One rank's kernels, with all the results side by side."""
    code = logits.code
    results = sampling.choose_tokens(
        kernels, sampling.Given(logits, *others), lambda it: code.reshape(it, (1, *it.shape))
    )
    joined = code.fresh_tensor((logits.shape[0], 4, MOST_LISTED), "f32")

    def join(kernel, *at):
        for number, result in enumerate(results):
            value = kernel.buffer(result)[at[: len(result.shape)]]
            kernel.buffer(joined)[at[0], number, at[1]] = (
                value if value.is_float else value.cast("sitofp", "f32")
            )

    return kernels.for_each(Task("join", (logits.shape[0], MOST_LISTED), join, [joined]))[0]


@pytest.mark.parametrize(
    ("card", "width"),
    [("cpu", 9001), swept("h100", 9001), ("vulkan", 9001), *(swept(it, 262_144) for it in ("cpu", "vulkan"))],
)
def test_the_kernels_take_flat_peaked_tied_sorted_masked_and_non_finite_logits(card, width):
    choices, noise = (
        varied_choices(len(SETTINGS)),
        torch.randn(len(SETTINGS), width, generator=torch.manual_seed(0)),
    )
    given = [torch.zeros(1, dtype=torch.int32), *map(torch.from_numpy, choices.values())]
    call = compiled(card, choose, [noise, *given], ["r", "", *["r"] * len(choices)])
    masked, broken = noise.masked_fill(noise < 3.2, -torch.inf), noise.clone()
    broken[0::4, 77], broken[1::4, -1], broken[2::4] = torch.nan, torch.inf, -torch.inf
    for logits in (noise / 100, noise * 8 + 30, (noise * 2).round(), noise.sort().values, masked, broken):
        tokens, logprobs, top_tokens, top_logprobs = call(logits, *given).numpy().swapaxes(0, 1)
        got = {
            "next_tokens": tokens[:, 0],
            "logprobs": logprobs[:, 0],
            "top_tokens": top_tokens,
            "top_logprobs": top_logprobs,
        }
        assert_chosen_as_on_the_host(got, logits.numpy(), choices)


@functools.cache
def bundle_of(tensor):
    folder = scratch_folder()
    write_checkpoint(folder / "model", "llama", num_hidden_layers=1, vocab_size=VOCABULARY)
    return open_bundle(export(folder, "model", parallel={"tensor": tensor}))


def stepped(tensor, **given):
    bundle, inputs = bundle_of(tensor), flat_inputs(prompts_of(16), [0], [16], [[0]], **given)
    with load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes(1)) as pipeline:
        return pipeline.submit("step", inputs).result()


def test_every_layout_chooses_the_tokens_that_the_host_would():
    choices = varied_choices(2 * len(SETTINGS))
    whole, split = (stepped(it, wanted=np.arange(2 * len(SETTINGS)) % 16, **choices) for it in (1, 3))
    for got in (whole, split):
        assert_chosen_as_on_the_host(got, got["logits"], choices)
    assert list(whole["next_tokens"]) == list(split["next_tokens"])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.4, 0, 1, 0), (0.5, 0, 0.6, 0), (1, 40, 0.8, 0), (0.7, 0, 1, 0.1)],
)
def test_split_ranks_draw_from_transformers_distribution(temperature, top_k, top_p, min_p):
    count, sampler = 12_000, Sampler(Sampling(temperature, top_p, top_k, min_p, seed=0), [0])
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    got = stepped(
        3, wanted=[15] * count, kept=[0], seeds=[sampler.draw(it)[-2:] for it in range(count)], **settings
    )
    warpers = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(got["logits"]))
    expected, found = (
        count * scores[0].double().softmax(-1).numpy(),
        np.bincount(got["next_tokens"], minlength=VOCABULARY),
    )
    assert not found[expected == 0].any()
    often = expected > 10
    expected, found = (np.append(it[often], it[~often].sum()) for it in (expected, found))
    chi_square = ((found - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert often.sum() > 5
    assert chi_square < often.sum() + 4 * (2 * often.sum()) ** 0.5


def test_a_step_that_wants_nothing_gives_empty_results():
    assert {name: it.shape for name, it in stepped(3, wanted=[]).items()} == {
        "next_tokens": (0,),
        "logprobs": (0,),
        "top_tokens": (0, MOST_LISTED),
        "top_logprobs": (0, MOST_LISTED),
        "logits": (0, VOCABULARY),
    }
