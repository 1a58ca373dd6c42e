"""State that is no keys and values, from a front end that the product does not know."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_model

from sharding import frontends
from tests.support import recurrent
from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.running import assert_close, prompts_of
from tests.support.sweeps import swept


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(frontends, "FRONT_ENDS", {"recurrent": recurrent.__name__} | frontends.FRONT_ENDS)
    torch.manual_seed(0)
    model = recurrent.Recurrent()
    save_model(model, tmp_path / "model.safetensors")
    return model


@pytest.mark.parametrize(("target", "tensor"), [("cpu", 3), swept("vulkan:llvmpipe", 1)])
def test_a_write_that_no_output_reads_is_there_for_the_next_call(tmp_path, model, target, tensor):
    bundle = export(tmp_path, "model.safetensors", parallel={"pipeline": 2, "tensor": tensor}, target=target)
    prompts = prompts_of(1, 70, 5)  # the long one goes in by chunks, beside the others
    rows = [word for prompt in prompts for word in ("--tokens", ",".join(map(str, prompt)))]
    result = shardc("run", bundle, *rows, "--max-new-tokens", 4, "--outputs", tmp_path / "out.safetensors")
    assert result.exit_code == 0, result.output
    outputs = load_file(tmp_path / "out.safetensors")
    for prompt, tokens, logits in zip(prompts, outputs["tokens"], outputs["logits"], strict=True):
        assert_close(logits, model.token_by_token([*prompt, *tokens[:-1].tolist()])[-4:], 1e-4)
    assert shardc("verify", bundle).exit_code == 0


def test_the_plan_and_the_manifest_follow_the_declaration(tmp_path, model):
    bundle = export(tmp_path, "model.safetensors", parallel={"pipeline": 2, "tensor": 3}, limits={"batch": 5})
    plan = json.loads(shardc("plan", tmp_path / "plan.yaml", "--json").stdout)
    assert [it["cache_bytes"] for it in plan["devices"]] == [2 * 5 * width * 4 for width in (7, 7, 6)] * 2
    device = json.loads((bundle / "manifest.json").read_text())["stages"][1]["devices"][2]
    assert device["caches"] == [
        {"name": f"sum{at}", "dtype": "float32", "shape": ["slots", 6]} for at in (2, 3)
    ]
