"""Estimates against arithmetic that can be done on paper."""

import json

import pytest

from sharding.plan.estimates import estimate_speed
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_config
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe

LAYERS_8B, HEAD_8B = 6.98e9, 0.525e9  # parameters
H100 = "target: h100\ndtype: bfloat16\n"


@pytest.fixture
def llama(tmp_path):
    return write_sparse_llama(tmp_path / "model")


def test_one_row_reads_the_weights_and_a_prompt_multiplies_by_them(llama):
    text = H100 + "hardware: {bandwidth: 1 TB/s, compute: 10TFLOP/s}"
    estimate = json.loads(shardc("plan", write_config(llama, text), "--json").stdout)["estimate"]
    assert estimate["decode_tokens_per_second"] == pytest.approx(1e12 / 2 / (LAYERS_8B + HEAD_8B), rel=0.01)
    assert estimate["first_token_seconds"] == pytest.approx(512 * 2 * LAYERS_8B / 10e12, rel=0.02)
    assert estimate["batch_tokens_per_second"] == pytest.approx(
        4 * estimate["decode_tokens_per_second"], 0.02
    )
    assert (estimate["first_token_bound"], estimate["decode_bound"]) == ("compute", "bandwidth")


def test_a_cpu_overlaps_reading_and_arithmetic_in_part(llama):
    # A parameter takes 0.4 ns to read, and 0.3 ns to multiply by at 80% of this rate.
    estimate = estimate_speed(plan_of(llama, "hardware: {bandwidth: 5GB/s, compute: 8.33GFLOP/s}"))
    assert 1 / estimate.decode_tokens_per_second == pytest.approx(0.5e-9 * (LAYERS_8B + HEAD_8B), rel=0.02)


def test_tensor_splits_shorten_a_step_and_stages_only_share_a_batch(llama):
    layouts = ("{tensor: 1}", "{tensor: 4}", "{pipeline: 4}", "{tensor: 4}\nhardware: {link: 10MB/s}")
    one, ranks, stages, starved = (estimate_speed(plan_of(llama, f"{H100}parallel: {it}")) for it in layouts)
    assert 2 < ranks.decode_tokens_per_second / one.decode_tokens_per_second < 4
    assert 0.95 < stages.decode_tokens_per_second / one.decode_tokens_per_second < 1
    assert 3 < stages.batch_tokens_per_second / stages.decode_tokens_per_second <= 4
    assert starved.decode_bound == "link"


def test_a_token_reads_only_its_experts(tmp_path):
    estimate = estimate_speed(plan_of(write_sparse_qwen3_moe(tmp_path / "model"), H100))
    assert estimate.decode_tokens_per_second == pytest.approx(3350e9 / 2 / 3.04e9, rel=0.02)


def test_there_is_none_without_figures_and_a_cards_is_called_a_ceiling(llama):
    assert "estimate" not in json.loads(shardc("plan", write_config(llama), "--json").stdout)
    assert "ceilings" in shardc("plan", write_config(llama, H100)).stdout


def test_bench_measures_what_was_estimated(tmp_path):
    write_checkpoint(tmp_path / "model", "llama")
    bundle = export(tmp_path, "model", hardware={"bandwidth": "10GB/s", "compute": "100GFLOP/s"})
    planned = json.loads(shardc("plan", tmp_path / "plan.yaml", "--json").stdout)["estimate"]
    result = json.loads(shardc("bench", bundle, "--json").stdout)
    assert result["estimate"] == planned
    assert all(result["measured"][name] == planned[name] for name in ("prompt_tokens", "batch_rows"))
    assert [result["measured"].pop(name) for name in ("drafted_tokens", "accepted_tokens")] == [0, 0]
    assert all(0 < value < float("inf") for value in result["measured"].values())
    assert shardc("bench", bundle).stdout.split()[:2] == ["measured", "estimate"]
