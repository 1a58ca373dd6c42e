"""Real bundles against transformers, in the ways that only the host can get wrong."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import sharding
from sharding.bundle import open_bundle
from sharding.export.pack import pack
from sharding.runtime.engine.generation import Options
from sharding.runtime.hosting import Host, Setup
from sharding.theta.storage import FileStorage
from tests.support.bundles import export, exported
from tests.support.checkpoints import reference_logits, reference_model
from tests.support.manual import blocks
from tests.support.tiny_models import write_tiny

PROMPTS = [np.random.default_rng(n).integers(101, size=n).tolist() for n in (1, 15, 40, 150)]


@pytest.fixture(scope="module")
def bundle():
    return open_bundle(exported("llama", pipeline=2, tensor=2))


def assert_scored_as(model, row, tolerance=1e-3):
    """Every token after the first, of the prompt too, has the reference's probability."""
    tokens = [*row.request.prompt, *row.tokens]
    wanted = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).detach().numpy()
    scores = row.take().scores
    assert [score.token for score in scores] == tokens[-len(scores) :]
    right = wanted[np.arange(len(wanted)), tokens[1:]][-len(scores) :]
    np.testing.assert_allclose([score.logprob for score in scores], right, atol=tolerance)
    return len(scores)


def crowd(bundle, devices, model):
    """More rows than the batch, in a pool too small for them, with a common start, and some to be scored."""
    host = Host.here(Setup(bundle, devices=devices))
    processor = host.processor(cache_tokens=176)
    prompts = [PROMPTS[2][n:] for n in range(1, 5)] + [*PROMPTS, PROMPTS[2] + PROMPTS[1], PROMPTS[3][:70]]
    options = Options(max_new_tokens=24, ignore_eos=True, as_text=False, logprobs=0)
    rows = processor.prepare_all(prompts, options)
    scored = processor.prepare_all(PROMPTS[:3], replace(options, scores_prompt=True))
    by_request = {row.request: row for row in (*rows, *scored)}
    with host.engine(processor.capacity) as engine:
        for request in by_request:
            engine.add(request)
        while engine.is_busy:
            for event in engine.step():
                by_request[event.request].advance(event)
    assert [assert_scored_as(model, row) for row in rows] == [24] * len(rows)
    assert [assert_scored_as(model, row) for row in scored] == [len(it) + 23 for it in PROMPTS[:3]]
    assert engine.scheduler.preemptions
    assert engine.state.pages.pool.free == engine.state.pages.pool.size
    return engine.scheduler.depth, engine.totals.reused_tokens


@pytest.mark.parametrize(("devices", "depth"), [((), 1), (["local-sync"], 2)])
def test_a_crowd_of_rows_matches_transformers(bundle, devices, depth):
    found, reused = crowd(bundle, devices, reference_model(bundle.folder.parent / "checkpoint"))
    assert (found, reused > 0) == (depth, True)


def test_a_hybrid_models_rows_match_transformers_and_share_nothing(tmp_path):
    model = write_tiny(tmp_path / "checkpoint", "lfm2")
    bundle = open_bundle(export(tmp_path, "checkpoint", parallel={"pipeline": 2}))
    assert crowd(bundle, ["local-sync"], model) == (2, 0)


def test_a_released_bundle_takes_a_crowd_too():
    release = Path(__file__).parents[1] / "released/1"
    with sharding.load(release / "decoder", cache_tokens=64) as model:
        prompts = [[5] * 17 + list(range(3, 3 + n)) for n in range(1, 9)]
        answers = model.generate(prompts, max_new_tokens=20, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        wanted = reference_logits(release / "llama", prompt + answer.tokens[:-1])[-20:]
        assert answer.tokens == wanted.argmax(-1).tolist()


def generate(bundle, prompt, count):
    with sharding.load(bundle.folder) as model:
        return model.generate([prompt], max_new_tokens=count, ignore_eos=True)[0].tokens


def test_a_load_reads_each_byte_of_each_devices_shards_once(bundle, monkeypatch):
    copied, copy = [], FileStorage.copy

    def counted(storage, offset, strides, destination):
        copied.append(destination.nbytes)
        copy(storage, offset, strides, destination)

    monkeypatch.setattr(FileStorage, "copy", counted)
    generate(bundle, [1], 2)
    parameters = [it for device in bundle.manifest.devices for it in device.parameters if it.pieces]
    assert sum(copied) == sum(np.prod(it.shape) * np.dtype(it.dtype).itemsize for it in parameters)


def test_the_manuals_host_needs_only_iree_and_gives_the_same_tokens(bundle, tmp_path):
    (host,) = blocks("docs/deployment.md", "python")
    assert "sharding" not in host
    (tmp_path / "host.py").write_text(host)
    pack(bundle, tmp_path / "packed")
    command = [sys.executable, "host.py", "packed", ",".join(map(str, PROMPTS[1]))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    wanted = ",".join(map(str, generate(bundle, PROMPTS[1], 8)))
    assert (result.stdout.strip(), result.stderr, result.returncode) == (wanted, "", 0)
