"""`context: true`: a cache that is split by tokens, and attention that the ranks join."""

import json

import pytest

from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_config
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sparse import write_sparse_default, write_sparse_llama
from tests.support.stepping import largest_error
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

VULKAN = "vulkan:llvmpipe"


def cached_tokens(bundle):
    """Of a page, in each device's first cache."""
    stages = json.loads((bundle / "manifest.json").read_text())["stages"]
    return [[device["caches"][0]["shape"][3] for device in stage["devices"]] for stage in stages]


@pytest.mark.parametrize("target", ["cpu", swept(VULKAN)])
def test_windows_and_capped_scores_across_stages(tmp_path, target):
    """A prompt of one token leaves the later ranks without a key, and so does a window of seven."""
    weights = write_checkpoint(tmp_path / "model", "gemma2", num_key_value_heads=2)
    stages = [
        {"layers": "0-1", "devices": [0, 1, 2], "context": True},
        {"layers": "2-3", "devices": [3]},
    ]
    bundle = export(tmp_path, weights, stages=stages, target=target, limits={"tokens": 512, "step": 64})
    assert cached_tokens(bundle) == [[6, 5, 5], [16]]
    assert_generates_as_transformers(bundle, weights, prompts_of(1, 150, 7, 18), new_tokens=12)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "tensor", "target", "settings"),
    [
        ("deepseek_v32", 2, "cpu", {}),  # a latent, and an indexer
        ("gpt_oss", 2, "cpu", {"num_key_value_heads": 1}),  # sinks
        swept("gpt_oss", 3, VULKAN, {"num_key_value_heads": 1}),
        swept("deepseek_v32", 3, VULKAN, {}),
        swept("deepseek_v3", 3, "cpu", {}),
        swept("deepseek_v4", 2, "cpu", {}),
        swept("glm_moe_dsa", 3, "cpu", {}),
        swept("minimax_m3_vl_text", 3, "cpu", {}),  # an indexer of blocks
        swept("llama4_text", 3, "cpu", {"num_key_value_heads": 1}),  # attention within chunks
        swept("falcon", 2, "cpu", {"alibi": True}),
        swept("qwen3_next", 2, "cpu", {"num_key_value_heads": 1}),
        swept("llama", 18, "cpu", {"num_attention_heads": 18, "num_key_value_heads": 1, "hidden_size": 72}),
    ],
)
def test_other_kinds_of_attention(tmp_path, model_type, tensor, target, settings):
    model = write_tiny(tmp_path / "model", model_type, **settings)
    bundle = export(tmp_path, "model", parallel={"tensor": tensor, "context": True}, target=target)
    caches = json.loads((bundle / "manifest.json").read_text())["stages"][0]["devices"][-1]["caches"]
    assert any(cache["shape"][3:4] == [max(1, 16 // tensor)] for cache in caches)
    assert largest_error(bundle, model) < 1e-3


def cache_bytes(weights, **parallel):
    config = write_config(weights, f"parallel: {parallel}\nlimits: {{batch: 1, context: 131072}}")
    return sum(it["cache_bytes"] for it in json.loads(shardc("plan", config, "--json").stdout)["devices"])


@pytest.mark.parametrize(("model", "repeats"), [("llama", 2), swept("deepseek_v32", 16)])
def test_all_ranks_together_hold_one_devices_cache(tmp_path, model, repeats):
    if model == "llama":
        weights = write_sparse_llama(tmp_path / "model", "70B", layers=2, max_position_embeddings=131072)
    else:
        weights = write_sparse_default(tmp_path / "model", model)
    whole = cache_bytes(weights)
    assert cache_bytes(weights, tensor=16) == repeats * whole
    assert cache_bytes(weights, tensor=16, context=True) == whole


@pytest.mark.sweep
def test_where_heads_divide_it_changes_nothing_and_says_so(tmp_path):
    weights = write_checkpoint(tmp_path / "model", "llama")
    plan = plan_of(weights, "parallel: {tensor: 3, context: true}")
    assert plan.warnings == (
        "`context: true` changes nothing here, since no two ranks would hold the same KV heads",
    )
