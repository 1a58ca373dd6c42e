"""Tiny encoder-decoders through compiled modules, against transformers' `generate`."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sharding
from tests.support.bundles import export, scratch_folder
from tests.support.cli import SHARDC, shardc
from tests.support.running import assert_close, prompts_of
from tests.support.several_parts import write_translator
from tests.support.sweeps import swept

PROMPTS = prompts_of(70, 1, 18, 33, 5, vocabulary=100)  # more than a batch, and past T5's furthest distance
ROWS = [f"--tokens={','.join(map(str, prompt))}" for prompt in PROMPTS]
LAYOUTS = {
    "t5": {"stages": [{"layers": "0-1", "devices": [0, 1]}, {"layers": "2-4", "devices": [2, 3]}]},
    "bart": {"stages": [{"layers": "0-2", "devices": [0, 1, 2]}, {"layers": "3-4", "devices": [3]}]},
    "marian": {"stages": [{"layers": "0-1", "devices": [0]}, {"layers": "2-4", "devices": [1]}]},
}


@functools.cache
def exported(model_type):
    folder = scratch_folder()
    model = write_translator(folder / "model", model_type)
    return export(folder, "model", **LAYOUTS[model_type]), model


def generated(model, prompt, **settings):
    return model.generate(torch.tensor([prompt]), **settings)[0, 1:].tolist()


def tokens_of(bundle, *flags):
    result = shardc("run", bundle, *ROWS, "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["tokens"]


@pytest.mark.parametrize("model_type", [swept("t5"), "marian", swept("bart")])
def test_logits_tokens_and_beams(tmp_path, model_type):
    bundle, model = exported(model_type)
    tokens = tokens_of(bundle, "--max-new-tokens", 40, "--outputs", tmp_path / "out.safetensors")
    assert tokens == [generated(model, it, max_new_tokens=40) for it in PROMPTS]
    for prompt, new, logits in zip(
        PROMPTS, tokens, load_file(tmp_path / "out.safetensors")["logits"], strict=True
    ):
        wanted = model(torch.tensor([prompt]), labels=torch.tensor([new])).logits[0]
        assert_close(logits[: len(new)], wanted.detach(), 1e-4)
    beams = tokens_of(bundle, "--max-new-tokens", 36, "--beams", 5)
    assert beams == [generated(model, it, max_new_tokens=36, num_beams=5) for it in PROMPTS]
    for flags in ([], ["--reference", "transformers"]):
        verdict = json.loads(shardc("verify", bundle, "--json", *flags).stdout)
        assert verdict["ok"]
        assert {it["function"] for it in verdict["checks"]} == {"encode", "prefill", "decode", "step"}


def test_a_packed_bundle_is_upgraded_and_runs_under_torchrun(tmp_path):
    bundle, model = exported("marian")
    assert shardc("pack", bundle, "-o", tmp_path / "packed").exit_code == 0
    assert shardc("upgrade", tmp_path / "packed", "-o", tmp_path / "again").exit_code == 0
    launcher = [
        Path(SHARDC).with_name("torchrun"),
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [
        *launcher,
        "--no-python",
        SHARDC,
        "run",
        tmp_path / "again",
        *ROWS,
        "--max-new-tokens=5",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert json.loads(done.stdout)["tokens"] == [generated(model, it, max_new_tokens=5) for it in PROMPTS]


def test_the_plan_names_the_parts_and_counts_a_shared_embedding_once(tmp_path):
    model = write_translator(tmp_path / "model", "bart")
    (tmp_path / "one.yaml").write_text("weights: model")
    plan = json.loads(shardc("plan", tmp_path / "one.yaml", "--json").stdout)
    assert plan["parts"] == {"encoder": [0, 1], "decoder": [2, 3, 4]}
    assert plan["devices"][0]["weight_bytes"] == 4 * (model.num_parameters() + model.config.vocab_size)
    assert plan["devices"][0]["cache_bytes"] == (3 + 3 + 1) * 4 * 128 * 2 * 48 * 4


def test_what_an_encoder_cannot_take():
    with sharding.load(exported("marian")[0]) as model:
        for prompt, message in (([], "no tokens"), ([1] * 129, "past the bundle's"), ([101], "vocabulary")):
            with pytest.raises(sharding.InputError, match=message):
                model.generate([prompt])
        with pytest.raises(sharding.InputError, match="does not go with sampling"):
            model.generate([[1]], beams=2, temperature=1)
