"""The cache as one pool, and room for activations."""

import json

import pytest

from sharding.plan.report.lock import make_lock
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_config, write_smollm2_shape
from tests.support.sparse import write_sparse_gemma3, write_sparse_qwen3_moe

TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # SmolLM2's layers, keys and values, heads and their width, in float32


@pytest.fixture
def model(tmp_path):
    return write_smollm2_shape(tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "tokens", "share"),
    [
        ("limits: {batch: 64, context: 100}", 64 * 112, 1),
        ("limits: {batch: 64, tokens: 1000}", 1008, 1),
        ("limits: {tokens: 1000}\ncache_dtype: float8", 1008, 1 / 4),
        ("limits: {tokens: 1000}\ncache_dtype: BFloat16", 1008, 1 / 2),
    ],
)
def test_the_pool_is_whole_pages_of_its_dtype(model, text, tokens, share):
    planned = json.loads(shardc("plan", write_config(model, text), "--json").stdout)
    assert planned["cache_tokens"] == tokens
    assert planned["devices"][0]["cache_bytes"] == tokens * TOKEN_BYTES * share


def test_only_with_a_pool_do_layers_keep_just_their_window(tmp_path):
    gemma, text = (
        write_sparse_gemma3(tmp_path / "model"),
        "dtype: bfloat16\nlimits: {batch: 1, context: 131072",
    )
    (as_released,), (pooled,) = (plan_of(gemma, text + end).devices for end in ("}", ", tokens: 131072}"))
    assert as_released.cache_bytes == 62 * 2**30
    assert (10 + 52 / 128) * 2**30 < pooled.cache_bytes < 11 * 2**30


def test_fill_takes_the_last_page_that_fits_beside_the_activations(model):
    plan = plan_of(model, "parallel: {pipeline: 2, tensor: 2}\nmemory: 200MiB\nlimits: {tokens: fill}")
    pages = plan.cache_tokens // 16
    spare = [(it.memory - it.peak_bytes) / (it.cache_bytes / pages) for it in plan.devices]
    assert 0 <= min(spare) < 1
    assert all(it.activation_bytes > 2**20 for it in plan.devices)


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("limits: {tokens: fill}", 2, "has no `memory` to fill"),
        ("limits: {batch: fill}", 2, "`batch` cannot be `fill`"),
        ("memory: 100MiB\nlimits: {tokens: fill}", 1, "leave no memory"),
    ],
)
def test_what_cannot_be_filled(model, text, status, message):
    result = shardc("plan", write_config(model, text))
    assert (result.exit_code, message in result.stderr, "plan.yaml:" in result.stderr) == (status, True, True)


def test_a_config_that_fits_only_without_activations_gets_a_warning(model):
    (device,) = plan_of(model).devices
    result = shardc("plan", write_config(model, f"memory: {device.total_bytes}"))
    assert result.exit_code == 0
    assert "fits its budget only without" in result.stderr
    assert not plan_of(model, f"memory: {device.peak_bytes}").warnings


def test_uneven_ranks_are_reported_with_a_cure_that_works(tmp_path):
    qwen = write_sparse_qwen3_moe(tmp_path / "model", 8, 4096, 64, 1536, fp8=True)
    (warning,) = plan_of(qwen, "parallel: {tensor: 8}").warnings
    assert "`experts: true` evens them out" in warning
    cured = plan_of(qwen, "parallel: {tensor: 8, experts: true}")
    sizes = [device.weight_bytes for device in cured.devices]
    assert (cured.warnings, max(sizes) < 1.1 * min(sizes)) == ((), True)


def test_a_step_has_a_default_for_each_kind_of_target_which_the_activations_count(model):
    cpu, card, given = (
        plan_of(model, it) for it in ("", "target: h100", "target: h100\nlimits: {step: 512}")
    )
    assert [it.step_limits["step"] for it in (cpu, card, given)] == [256, 2048, 512]
    assert (
        cpu.devices[0].activation_bytes
        <= given.devices[0].activation_bytes
        < card.devices[0].activation_bytes
    )
    assert [set(make_lock(it)["limits"]) - {"batch", "context"} for it in (card, given)] == [set(), {"step"}]


def test_the_default_step_shrinks_to_what_fits(model):
    (device,) = plan_of(model, "target: h100\nlimits: {step: 1024}").devices
    plan = plan_of(model, f"target: h100\nmemory: {device.peak_bytes}B")
    assert (plan.step_limits["step"], plan.warnings) == (1024, ())


def test_snapshots_are_counted_beside_the_cache_and_give_way_to_a_budget(tmp_path):
    gemma, text = write_sparse_gemma3(tmp_path / "model"), "limits: {batch: 4, context: 8192, tokens: 32768"
    (usual,), (more,) = (plan_of(gemma, text + end).devices for end in ("}", ", snapshots: 8}"))
    assert (more.cache_bytes, more.snapshot_bytes) == (usual.cache_bytes, 2 * usual.snapshot_bytes)
    assert usual.snapshot_bytes == 4 * 1024 * 52 * 2 * 16 * 128 * 4  # a window of each sliding layer
    assert plan_of(gemma, f"{text}}}\nmemory: {usual.peak_bytes - 1}B").step_limits["snapshots"] == 2
