import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from sharding.runtime.device.threaded_stage import LoadedStage
from sharding.verify.expectation import relative_error
from tests.support.bundles import export, exported
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc


@pytest.mark.parametrize("reference", ["torch", "transformers"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_right_bundle_passes_at_every_boundary(family, reference):
    result = shardc("verify", exported(family, pipeline=2, tensor=2), "--reference", reference, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["diverged"]) == (0, True, None)
    functions = ["forward"] if family == "bert" else ["prefill", "decode", "step"]
    numbers = [it for it in report["checks"] if it["result"] not in ("next_tokens", "logprobs")]
    assert [(it["stage"], it["function"]) for it in numbers] == [(s, f) for s in (0, 1) for f in functions]
    assert all(0 < check["error"] < 1e-4 for check in numbers)
    assert len(report["checks"]) - len(numbers) == (0 if family == "bert" else 2)


@pytest.mark.parametrize("reference", ["torch", "transformers"])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_wrong_shard_fails_and_its_stage_is_named(tmp_path, stage, reference):
    bundle = shutil.copytree(exported(pipeline=2, tensor=2).parent, tmp_path / "copy") / "bundle"
    manifest = json.loads((bundle / "manifest.json").read_text())
    first, second = (
        next(it for it in device["repeated"] if "up_proj" in it["name"])
        for device in manifest["stages"][stage]["devices"]
    )
    second["pieces"] = first["pieces"]  # both ranks get the first one's slice
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    result = shardc("verify", bundle, "--reference", reference)
    assert result.exit_code == 1
    assert f"error: stage {stage} (layers" in result.stderr
    assert json.loads(shardc("verify", bundle, "--json").stdout)["diverged"] == stage


def test_a_packed_bundle_is_held_against_the_checkpoint_given(tmp_path):
    assert shardc("pack", exported(), "-o", tmp_path / "packed").exit_code == 0
    assert (
        shardc("verify", tmp_path / "packed", "--weights", exported().with_name("checkpoint")).exit_code == 0
    )
    other = write_checkpoint(tmp_path / "other", "llama", seed=1)
    assert shardc("verify", tmp_path / "packed", "--weights", other).exit_code == 1


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([[1000, 0], [1, 0.5]], [[1000, 0], [1, 0]], 0.5),  # a large row hides no small one
        ([[np.nan, 1]], [[1, 1]], np.inf),
        ([[np.nan, 1]], [[np.nan, 1]], np.inf),
        ([[-np.inf, 1]], [[-np.inf, 2]], 0.5),
        ([[0, 1]], [[-np.inf, 1]], np.inf),
        ([[1, 1]], [[1, 1, 1]], np.inf),
        ([[0, 0]], [[0, 0]], 0),
    ],
)
def test_relative_error(got, wanted, error):
    assert relative_error(np.array(got, float), np.array(wanted, float), -1) == error


def test_a_long_row_goes_in_by_the_engines_chunks_and_each_is_compared(tmp_path, monkeypatch):
    checkpoint = exported(pipeline=2, tensor=2).with_name("checkpoint")
    bundle = export(tmp_path, checkpoint, parallel={"pipeline": 2, "tensor": 2}, limits={"step": 32})
    save_file({"input_ids": np.random.default_rng(0).integers(101, size=(1, 256))}, tmp_path / "in")
    verify, call, starts = ["verify", bundle, "--inputs", tmp_path / "in"], LoadedStage.call, []
    assert shardc(*verify).exit_code == 0

    def wrong_in_one_chunk(stage, function, values):
        starts.append(values["start"].item())
        return {name: it * (1 + (starts[-1] == 64)) for name, it in call(stage, function, values).items()}

    monkeypatch.setattr(LoadedStage, "call", wrong_in_one_chunk)
    assert json.loads(shardc(*verify, "--json").stdout)["diverged"] == 0
    assert starts == [*range(0, 255, 32), 255] * 4  # padded and flat, on each stage
