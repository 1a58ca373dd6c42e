"""Quantized models that are more than one plain decoder, verified and then verified from their record."""

import json

import pytest

from sharding.bundle import open_bundle
from tests.support.adapters import write_adapter
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.own import write_own
from tests.support.prediction import write_predicting
from tests.support.processes import PATIENCE, torchrun
from tests.support.several_parts import write_seer, write_translator

pytestmark = pytest.mark.sweep


def translator(folder):
    write_adapter(write_translator(folder, "t5"), folder.with_name("lora"), target_modules=["q", "v", "wo"])
    return {"adapter": "lora", "parallel": {"pipeline": 2}}


def seer(folder):
    write_seer(folder, "gemma3")
    return {"inputs": ["text", "image"], "parallel": {"pipeline": 2}}


def predicting(folder):
    write_predicting(folder, "deepseek_v3")
    return {"draft": "mtp"}


def experts_apart(folder):
    write_checkpoint(folder, "qwen3_moe", moe_intermediate_size=32)
    return {"stages": [{"layers": "0-3", "devices": [0], "experts": {"devices": [1, 2]}}]}


def own_module(folder):
    folder.mkdir()
    return write_own(folder, "Plain")[1]


@pytest.mark.parametrize("write", [translator, seer, predicting, experts_apart, own_module])
def test_the_record_gives_the_same_checks(tmp_path, write):
    settings, record, packed = write(tmp_path / "model"), tmp_path / "record", tmp_path / "packed"
    bundle = export(tmp_path, "model", "--allow-code", quantize="int4", **settings)
    result = shardc("verify", bundle, "--allow-code", "--record", record, "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["quantization"]["kl_divergence"] or report["quantization"]["error"]) > 1e-4
    assert shardc("pack", bundle, "--reference", record, "-o", packed).exit_code == 0
    assert json.loads(shardc("verify", packed, "--json").stdout) == report | {"recorded": True}
    assert shardc("inspect", packed).stdout.count(" yes") == len(open_bundle(packed).manifest.devices)
    if write is seer:  # over processes, its tower runs in slices
        with torchrun(2, "verify", packed, "--json") as process:
            stdout, stderr = process.communicate(timeout=PATIENCE)
        assert len(json.loads(stdout).get("checks", ())) == len(report["checks"]), stderr
        assert process.returncode == 0
