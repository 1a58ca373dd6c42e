"""A recorded reference: `verify --record`, `pack --reference`, and verifying without the checkpoint."""

import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sharding.bundle import open_bundle
from sharding.errors import ShardcError
from sharding.ir.paging import PoolSizes
from sharding.verify import compare
from sharding.verify.expectation import Call, Expectation, Wanted
from sharding.verify.recording import read_record, write_record
from sharding.verify.trials import PERIOD
from tests.support.bundles import exported, scratch_folder
from tests.support.cli import shardc
from tests.support.processes import PATIENCE, torchrun


@functools.cache
def recorded(family="llama"):
    bundle, file = exported(family, pipeline=2, tensor=2), scratch_folder() / "record"
    result = shardc("verify", bundle, "--record", file, "--json")
    assert result.exit_code == 0, result.output
    return bundle, file, json.loads(result.stdout)


def packed_alone(folder, family="llama", layer=None):
    """With its checkpoint gone, after one number of a layer's was changed."""
    bundle, file, _ = recorded(family)
    checkpoint = shutil.copytree(bundle.with_name("checkpoint"), folder / "checkpoint")
    if layer is not None:
        tensors = load_file(checkpoint / "model.safetensors")
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"][0, 5] += 0.5
        save_file(tensors, checkpoint / "model.safetensors")
    result = shardc("pack", bundle, "--weights", checkpoint, "--reference", file, "-o", folder / "packed")
    assert (result.exit_code, "the reference is of the weights" in result.stderr) == (0, layer is not None)
    shutil.rmtree(checkpoint)
    return folder / "packed"


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_record_gives_the_checks_that_the_model_gave(tmp_path, family):
    report = json.loads(shardc("verify", packed_alone(tmp_path, family), "--json").stdout)
    assert report == recorded(family)[2] | {"recorded": True}


def test_it_needs_neither_torch_nor_the_compiler(tmp_path):
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'sympy', 'iree.compiler']))"
    command = [sys.executable, "-c", f"{absent}; from shardc_cli.main import main; main()"]
    done = subprocess.run([*command, "verify", packed_alone(tmp_path)], capture_output=True, text=True)
    assert "the bundle matches the record of torch" in done.stdout, done.stderr


@pytest.mark.parametrize(("layer", "stage"), [(0, 0), (3, 1)])
def test_one_changed_number_fails_in_its_stage(tmp_path, layer, stage):
    result = shardc("verify", packed_alone(tmp_path, layer=layer), "--json")
    assert (result.exit_code, json.loads(result.stdout)["diverged"]) == (1, stage)


@pytest.mark.sweep
@pytest.mark.parametrize(("layer", "stage"), [(None, None), (0, 0), (3, 1)])
def test_over_processes(tmp_path, layer, stage):
    with torchrun(4, "verify", packed_alone(tmp_path, layer=layer), "--json") as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    report = json.loads(stdout)
    assert (report.get("diverged", stderr), bool(process.returncode)) == (stage, stage is not None)
    assert len(report["checks"]) == len(recorded()[2]["checks"])


def test_packing_again_keeps_it_only_with_the_same_weights(tmp_path):
    packed, checkpoint = packed_alone(tmp_path), recorded()[0].with_name("checkpoint")
    shardc("pack", packed, "-o", tmp_path / "again")
    assert shardc("verify", tmp_path / "again").exit_code == 0
    assert "left out" in shardc("pack", packed, "--weights", checkpoint, "-o", tmp_path / "again").stderr
    assert not (tmp_path / "again" / "reference.record").exists()


def test_a_host_without_the_device_still_records(tmp_path, monkeypatch):
    def lacking(*_):
        raise ShardcError("this machine has no cuda device")

    with monkeypatch.context() as patch:
        patch.setattr(compare, "bind_device", lacking)
        result = shardc("verify", exported(), "--record", tmp_path / "record", "--json")
        assert shardc("verify", exported()).exit_code == 3
    assert (result.exit_code, json.loads(result.stdout)["ok"], "not verified" in result.stderr) == (
        0,
        None,
        True,
    )
    assert shardc("verify", exported(), "--reference", tmp_path / "record").exit_code == 0


def test_refusals(tmp_path):
    bundle, file, _ = recorded()
    data = file.read_bytes()
    (tmp_path / "short").write_bytes(data[:-9])
    (tmp_path / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    for command, message in (
        (("verify", bundle, "--reference", tmp_path / "short"), "is cut short"),
        (("verify", bundle, "--reference", tmp_path / "flipped"), "is damaged"),
        (("verify", bundle, "--reference", "troch"), "neither torch nor transformers nor a file"),
        (("verify", bundle, "--reference", file, "--inputs", file), "--inputs does not go with"),
        (("verify", bundle, "--record", bundle / "manifest.json"), "would overwrite"),
        (("verify", bundle, "--record", tmp_path / "no" / "such"), "is not a writable folder"),
        (("pack", exported(), "--reference", file, "-o", tmp_path / "out"), "was recorded for another"),
    ):
        result = shardc(*command)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_huge_model_stays_under_20_mb_and_a_wrong_row_or_column_still_shows(tmp_path):
    random, bundle = np.random.default_rng(0), open_bundle(exported())

    def call():
        results = {f"layer{it}.0": random.random((22, 16384), np.float32) for it in range(8)}
        results["logits"] = random.random((4, 262144), np.float32)
        image = np.resize(random.random(PERIOD, np.float32), (3, 1500, 1500))
        return Call(
            "step",
            {"image": image},
            {name: Wanted(it.shape, it.ravel(), True) for name, it in results.items()},
        )

    calls = [call() for _ in range(4)]
    assert (
        10e6
        < write_record(tmp_path / "record", bundle, Expectation("torch", 1e-3, PoolSizes(), calls))
        < 20e6
    )
    kept, whole = read_record(tmp_path / "record", bundle).calls[2], calls[2].wanted["layer3.0"]
    assert np.array_equal(kept.inputs["image"], calls[2].inputs["image"])
    assert kept.wanted["layer3.0"].error_of(whole.values.reshape(whole.shape)) == 0
    for index in (np.s_[21], np.s_[:, 77]):
        wrong = whole.values.reshape(whole.shape).copy()
        wrong[index] += 0.01
        assert kept.wanted["layer3.0"].error_of(wrong) == pytest.approx(0.01, 0.01)
