"""Plans of fused, stacked and quantized weights, as transformers and compressed-tensors write them."""

import pytest

from sharding.errors import InputError
from sharding.theta.placement import Replicated, Split
from tests.support.checkpoints import write_checkpoint
from tests.support.plans import plan_of
from tests.support.quantized import write_quantized

SIZES = {"num_hidden_layers": 1, "intermediate_size": 70}  # with six heads of 8 over three KV heads


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixtral") / "model", "mixtral", **SIZES)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Twelve heads of 8 over six KV heads, and an MLP of 160."""
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 6, "intermediate_size": 160}
    folder = tmp_path_factory.mktemp("llama") / "model"
    return write_checkpoint(folder, "llama", num_hidden_layers=1, attention_bias=True, **sizes)


def ranges(plan, name):
    placement = plan.stages[0].weights[f"model.layers.0.{name}"].sharded.placement
    return (placement.dim, *map(list, placement.ranges)) if isinstance(placement, Split) else placement


def test_each_section_of_a_fused_weight_follows_the_heads(tmp_path):
    plan = plan_of(write_checkpoint(tmp_path / "model", "phi3", **SIZES), "parallel: {tensor: 2}")
    first, second = [(0, 24), (48, 64), (72, 88)], [(24, 48), (56, 72), (80, 96)]
    assert ranges(plan, "self_attn.qkv_proj.weight") == (0, first, second)
    assert ranges(plan, "mlp.gate_up_proj.weight") == (0, [(0, 35), (70, 105)], [(35, 70), (105, 140)])


def test_experts_are_sliced_or_dealt_out_whole(mixtral):
    sliced = plan_of(mixtral, "parallel: {tensor: 2}")
    assert ranges(sliced, "mlp.experts.up_proj.weight") == (1, [(0, 35)], [(35, 70)])
    assert ranges(sliced, "mlp.experts.down_proj.weight") == (2, [(0, 35)], [(35, 70)])
    whole = plan_of(mixtral, "parallel: {tensor: 2, experts: true}")
    for name in ("gate", "up", "down"):
        assert ranges(whole, f"mlp.experts.{name}_proj.weight") == (0, [(0, 3)], [(3, 5)])
    first, second = (device.weight_bytes for device in whole.devices)
    assert first - second == 3 * 70 * 48 * 4 + 2 * 48 * 4  # an expert, and a row of embedding and of head


def test_a_rule_names_the_stored_keys_and_dimensions_of_experts(mixtral):
    plan = plan_of(mixtral, 'parallel: {tensor: 2}\nrules: {"*.experts.*.w2.weight": {split: 0}}')
    assert ranges(plan, "mlp.experts.down_proj.weight") == (1, [(0, 24)], [(24, 48)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('rules: {"*.experts.0.w2.weight": replicate}', "matches some of a layer's experts"),
        ('rules: {"*.w2.weight": {split: 2}}', "has no dimension 2"),
        ("parallel: {tensor: 6, experts: true}", "more than the model's 5 experts"),
    ],
)
def test_refusals_about_experts(mixtral, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(mixtral, text)


def test_experts_stored_as_one_tensor_count_the_same(mixtral, tmp_path):
    options = {"save_original_format": False}
    fused = write_checkpoint(tmp_path / "model", "mixtral", save_options=options, **SIZES)
    plan = plan_of(fused)
    assert plan.stages[0].weights["model.layers.0.mlp.experts.up_proj.weight"].weight.keys == (
        "model.layers.0.mlp.experts.gate_up_proj",
    )
    assert plan.devices == plan_of(mixtral).devices


def test_followers_are_cut_on_their_leaders_groups(llama, tmp_path):
    quantized, _ = write_quantized(llama, tmp_path, "int4-group", group=32)
    plan = plan_of(quantized, "parallel: {tensor: 2}")
    assert ranges(plan, "mlp.down_proj.weight") == (1, [(0, 96)], [(96, 160)])
    assert ranges(plan, "mlp.up_proj.weight") == (0, [(0, 96)], [(96, 160)])
    assert ranges(plan, "self_attn.q_proj.bias") == (0, [(0, 64)], [(64, 96)])
    assert not plan.warnings


def test_a_leader_bias_and_cache_are_cut_on_their_followers_blocks(llama, tmp_path):
    quantized, _ = write_quantized(llama, tmp_path, "fp8-block", block=(32, 8))
    plan = plan_of(quantized, "parallel: {tensor: 3}")
    assert ranges(plan, "mlp.down_proj.weight") == (1, [(0, 64)], [(64, 128)], [(128, 160)])
    keys = (0, [(0, 32)], [(0, 32)], [(32, 48)])
    assert ranges(plan, "self_attn.k_proj.weight") == ranges(plan, "self_attn.k_proj.bias") == keys
    assert plan.stages[0].states["model.layers.0.cache"] == Split(2, (((0, 4),), ((0, 4),), ((4, 6),)))


def test_a_block_with_too_few_groups_is_replicated_with_a_warning(llama, tmp_path):
    quantized, _ = write_quantized(llama, tmp_path, "int4-group", group=32)
    plan = plan_of(quantized, "parallel: {tensor: 4}")
    assert ranges(plan, "self_attn.o_proj.weight") == ranges(plan, "self_attn.k_proj.bias") == Replicated()
    assert plan.stages[0].states["model.layers.0.cache"] == Replicated()
    assert ranges(plan, "mlp.up_proj.weight")[0] == 0
    (warning,) = plan.warnings
    assert "96 indices in runs of 32, as quantization groups require, make only 3 pieces" in warning
