"""Real bundles against transformers, in the ways that only the host can get wrong."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from sharding.bundle import open_bundle
from sharding.export.pack import pack
from sharding.frontends.fit import open_weights
from sharding.ir.paging import Room
from sharding.runtime.engine.generate import Request, generate
from sharding.runtime.engine.pipeline import load_pipeline
from sharding.theta.storage import FileStorage
from tests.support.bundles import exported
from tests.support.checkpoints import reference_logits
from tests.support.manual import blocks

PROMPTS = [np.random.default_rng(n).integers(101, size=n).tolist() for n in (1, 15, 40, 150)]


@pytest.fixture(scope="module")
def bundle():
    return open_bundle(exported("llama", pipeline=2, tensor=2))


@pytest.mark.parametrize(("device_map", "depth"), [({}, 1), (dict.fromkeys(range(4), "local-sync"), 2)])
def test_unequal_rows_in_chunks_and_micro_batches_match_transformers(bundle, device_map, depth):
    launch = partial(load_pipeline, bundle, open_weights(bundle, None), device_map)
    with launch(Room(1)) as pipeline:
        assert pipeline.depth == depth
    generation = generate(bundle, Request(PROMPTS, 6, keep_logits=True), launch)
    for prompt, tokens, logits in zip(PROMPTS, generation.tokens, generation.logits, strict=True):
        wanted = reference_logits(bundle.folder.parent / "checkpoint", prompt + tokens[:-1])[-6:].numpy()
        assert np.abs(logits - wanted).max() <= 1e-3 * np.abs(wanted).max()
        assert tokens == logits.argmax(-1).tolist()


def test_a_load_reads_each_byte_of_each_devices_shards_once(bundle, monkeypatch):
    copied, copy = [], FileStorage.copy

    def counted(storage, offset, strides, destination):
        copied.append(destination.nbytes)
        copy(storage, offset, strides, destination)

    monkeypatch.setattr(FileStorage, "copy", counted)
    generate(bundle, Request([[1]], 2))
    parameters = [it for device in bundle.manifest.devices for it in device.parameters if it.pieces]
    assert sum(copied) == sum(np.prod(it.shape) * np.dtype(it.dtype).itemsize for it in parameters)


def test_the_manuals_host_needs_only_iree_and_gives_the_same_tokens(bundle, tmp_path):
    (host,) = blocks("docs/deployment.md", "python")
    assert "sharding" not in host
    (tmp_path / "host.py").write_text(host)
    pack(bundle, tmp_path / "packed")
    command = [sys.executable, "host.py", "packed", ",".join(map(str, PROMPTS[1]))]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    wanted = ",".join(map(str, generate(bundle, Request([PROMPTS[1]], 8)).tokens[0]))
    assert (result.stdout.strip(), result.stderr, result.returncode) == (wanted, "", 0)
