"""A cache that keeps only its layers' windows, or float8, through compiled modules."""

import json

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sweeps import swept


@pytest.mark.parametrize("implementation", ["builtin", swept("transformers")])
def test_rows_go_round_their_rings_several_times(tmp_path, implementation):
    model = write_checkpoint(
        tmp_path / "model", "gemma3_text", max_position_embeddings=1024, sliding_window=40
    )
    limits = {"batch": 2, "context": 1024, "tokens": 1400}
    bundle = export(tmp_path, "model", implementation=implementation, limits=limits, parallel={"tensor": 2})
    caches = json.loads(shardc("plan", tmp_path / "plan.yaml", "--json").stdout)["devices"][0]["cache_bytes"]
    assert (
        caches == (88 + 3 * 2 * 20) * 2 * 2 * 16 * 12 * 4
    )  # the pages of one full layer, and of three rings
    assert_generates_as_transformers(bundle, model, prompts_of(900, 310, 5, 630), new_tokens=24)
    assert shardc("upgrade", bundle, "-o", tmp_path / "again").exit_code == 0
    assert (tmp_path / "again/manifest.json").read_text() == (bundle / "manifest.json").read_text()
    assert shardc("verify", bundle).exit_code == 0


def test_a_float8_cache_rounds_as_torch_does(tmp_path, monkeypatch):
    attend = modeling_llama.eager_attention_forward

    def rounding(module, queries, keys, values, *others, **named):
        keys, values = (it.to(torch.float8_e4m3fn).float() for it in (keys, values))
        return attend(module, queries, keys, values, *others, **named)

    model = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    bundle = export(tmp_path, "model", cache_dtype="float8")
    assert shardc("verify", bundle).exit_code == 0
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", rounding)
    assert_generates_as_transformers(bundle, model, prompts_of(20, 3))
