import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from sharding import InputError
from sharding.bundle import open_bundle
from sharding.bundle.archive import archived_tensors
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline
from tests.support.bundles import exported
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import SHARDC, shardc
from tests.support.hub_server import serve_hub


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(exported("llama", pipeline=2, tensor=2).parent, tmp_path / "work") / "bundle"


def pack(*args):
    result = shardc("pack", *args)
    assert result.exit_code == 0, result.output


def outputs(folder, scratch, *options):
    request = ["--chat", "--prompt", "Hello", "--max-new-tokens", 3, "--outputs", scratch / "outputs"]
    result = shardc("run", folder, *request, *options)
    assert result.exit_code == 0, result.output
    return result.stdout, (scratch / "outputs").read_bytes()


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_packed_bundle_gives_the_same_logits_elsewhere_with_the_checkpoint_gone(bundle, tmp_path):
    before = outputs(bundle, tmp_path)
    pack(bundle, "-o", bundle.parent / "packed")
    pack(bundle, "-o", bundle.parent / "again")
    assert content(bundle.parent / "again") == content(bundle.parent / "packed")
    assert open_bundle(bundle.parent / "packed").manifest.weights.location == "../checkpoint"
    moved = (bundle.parent / "packed").rename(tmp_path / "другое место")
    shutil.rmtree(bundle.parent)
    assert outputs(moved, tmp_path) == before


def test_a_fine_tune_can_be_packed_or_laid_over_a_packed_bundle(bundle, tmp_path):
    tuned = write_checkpoint(tmp_path / "tuned", "llama", seed=1, tokenizer=True)
    wanted = outputs(bundle, tmp_path, "--weights", tuned)
    pack(bundle, "-o", tmp_path / "a")
    pack(bundle, "-o", tmp_path / "b", "--weights", tuned)
    assert (
        outputs(tmp_path / "a", tmp_path, "--weights", tuned) == outputs(tmp_path / "b", tmp_path) == wanted
    )
    assert outputs(tmp_path / "a", tmp_path) != wanted
    assert open_bundle(tmp_path / "b").manifest.weights.location == "../tuned"


def test_a_share_holds_only_its_devices_whether_cut_from_a_checkpoint_or_from_a_pack(bundle, tmp_path):
    pack(bundle, "-o", tmp_path / "whole")
    pack(bundle, "-o", tmp_path / "share", "--devices", "2-3")
    shutil.rmtree(bundle.parent / "checkpoint")
    pack(tmp_path / "whole", "-o", tmp_path / "same", "--devices", "3, 2")
    assert content(tmp_path / "same") == content(tmp_path / "share")
    held = sorted(path.name for path in (tmp_path / "share").glob("device*"))
    assert held == ["device2.irpa", "device2.vmfb", "device3.irpa", "device3.vmfb"]
    result = shardc("run", tmp_path / "share", "--tokens", "1")
    assert result.exit_code == 2
    assert "holds no weights for device 0; its packed devices are 2, 3" in result.stderr


@pytest.mark.parametrize("name", ["device1.irpa", "tokenizer.json"])
def test_one_changed_bit_in_a_packed_file_is_noticed(bundle, tmp_path, name):
    pack(bundle, "-o", tmp_path / "packed")
    data = bytearray((tmp_path / "packed" / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "packed" / name).write_bytes(data)
    result = shardc("run", tmp_path / "packed", "--prompt", "a")
    assert (result.exit_code, f"{name} is damaged" in result.stderr) == (2, True)


def test_only_the_files_that_the_devices_need_are_fetched(bundle, tmp_path):
    split = write_checkpoint(
        tmp_path / "split", "llama", tokenizer=True, save_options={"max_shard_size": "60KB"}
    )
    file_of = json.loads((split / "model.safetensors.index.json").read_text())["weight_map"]
    parameters = open_bundle(bundle).manifest.devices[3].parameters
    needed = {file_of[piece.key] for parameter in parameters for piece in parameter.pieces}
    assert needed < set(file_of.values())
    with serve_hub(tmp_path / "home") as hub:
        commit = hub.publish("org/model", split)
        pack(bundle, "-o", tmp_path / "share", "--devices", "3", "--weights", "hf://org/model")
        assert hub.downloaded() == needed
        assert open_bundle(tmp_path / "share").manifest.weights.location == f"hf://org/model@{commit}"
        assert outputs(bundle, tmp_path, "--weights", "hf://org/model") == outputs(bundle, tmp_path)


def test_free_space_is_checked_first(bundle, tmp_path, monkeypatch):
    pack(bundle, "-o", tmp_path / "out/packed")
    before = content(tmp_path / "out/packed")
    usage = shutil.disk_usage(tmp_path)._replace(free=sum(map(len, before.values())) * 9 // 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = shardc("pack", bundle, "-o", tmp_path / "out/packed")
    assert (result.exit_code, result.stderr.startswith("error: not enough space")) == (3, True)
    assert content(tmp_path / "out/packed") == before


def test_a_write_that_fails_halfway_leaves_the_old_bundle(bundle, tmp_path):
    pack(bundle, "-o", tmp_path / "out/packed", "--devices", "0")
    before = content(tmp_path / "out/packed")
    command = [
        "sh",
        "-c",
        'ulimit -f 100; exec "$@"',
        "sh",
        SHARDC,
        "pack",
        bundle,
        "-o",
        tmp_path / "out/packed",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "file too large" in result.stderr) == (3, True)
    assert content(tmp_path / "out/packed") == before
    assert os.listdir(tmp_path / "out") == ["packed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o bundle", "which is an input"),
        ("-o bundle/packed", "which is an input"),
        ("-o checkpoint", "which is an input"),
        ("-o packed --devices 1,4", "has no device 4"),
        ("-o packed --devices 3-1", "is not a list of devices"),
        ("-o packed --weights none", "none does not exist"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(bundle, monkeypatch, arguments, message):
    monkeypatch.chdir(bundle.parent)
    before = sorted(bundle.parent.rglob("*"))
    result = shardc("pack", "bundle", *arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert sorted(bundle.parent.rglob("*")) == before


@pytest.mark.parametrize("length", [None, 0])
def test_an_archive_that_changes_after_loading_changes_nothing(tmp_path, length):
    assert shardc("pack", exported(), "-o", tmp_path / "packed").exit_code == 0
    one = np.ones(1, np.int32)
    inputs = {"tokens": one[None] * 5, "start": one * 0, "count": one, "page_table": one[None] * 0}
    with load_pipeline(open_bundle(tmp_path / "packed"), None, {}, PoolSizes(1, 1)) as pipeline:
        before = pipeline.submit("decode", inputs).result()["logits"]
        (archive,) = (tmp_path / "packed").rglob("*.irpa")
        with archive.open("r+b") as file:
            file.write(bytes(archive.stat().st_size))
            file.truncate(length)
        np.testing.assert_array_equal(pipeline.submit("decode", inputs).result()["logits"], before)


def test_an_archive_that_changes_while_it_is_read_is_refused(tmp_path):
    assert shardc("pack", exported(), "-o", tmp_path / "packed").exit_code == 0
    bundle = open_bundle(tmp_path / "packed")
    tensor, *_ = archived_tensors(bundle, bundle.manifest.devices[0]).values()
    with pytest.raises(InputError, match="changed after"), tensor.storage.file.open("") as file:
        os.utime(file.name, (0, 0))
