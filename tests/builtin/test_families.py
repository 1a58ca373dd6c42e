"""Every family and setting gives transformers' numbers."""

import functools

import pytest
import torch

from sharding.frontends.builtin.settings import READERS
from tests.builtin.eager import (
    TOKENS,
    assert_matches_transformers,
    int32,
    load_model,
    results_and_reference,
    stepped_logits,
)
from tests.support.checkpoints import FAMILIES, reference_logits, write_checkpoint

FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 5.0, 9.0]}

results_of_original = functools.cache(assert_matches_transformers)


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 10000.0, **parameters}}


def older(**settings):
    return {"rope_parameters": None, **settings}


def name_case(value):
    return "+".join(value) if isinstance(value, dict) else None


def test_every_family_has_a_test_checkpoint():
    assert FAMILIES.keys() == READERS.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_family(original, family):
    results_of_original(original(family))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rms_norm_eps": 0.01}),
        *[("llama", {"hidden_act": name}) for name in ("gelu", "gelu_fast", "quick_gelu", "relu", "relu2")],
        ("llama", rope(rope_theta=50)),
        ("llama", older(rope_theta=50, rope_scaling=None)),
        ("llama", rope(rope_type="linear", factor=3)),
        ("llama", older(rope_theta=500.0, rope_scaling={"type": "linear", "factor": 3.0})),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", rope(rope_type="llama3", original_max_position_embeddings=128, **LLAMA3)),
        ("llama", older(rope_scaling={"rope_type": "llama3", **LLAMA3})),
        ("llama", rope(**YARN) | {"original_max_position_embeddings": 1024}),
        ("qwen2", rope(**YARN)),
        ("qwen2", rope(**YARN, beta_fast=4, beta_slow=0.1, truncate=False)),
        ("qwen2", rope(**YARN, mscale=2.0, mscale_all_dim=0.5)),
        ("qwen2", rope(**YARN, attention_factor=0.8)),
        ("qwen2", rope(**YARN | {"factor": None})),
        ("qwen2", {"layer_types": None, "max_window_layers": 1}),
        ("qwen2", {"layer_types": None, "use_sliding_window": False}),
        ("qwen2", {"layer_types": [SLIDING, FULL, SLIDING, FULL]}),
        (
            "qwen3",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0},
        ),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 30}),
        ("gemma2", {"layer_types": None, "sliding_window": 8}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 2}),
        ("gemma3_text", {"layer_types": None}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("gemma3_text", older()),
        ("gemma3_text", older(rope_theta=500.0, rope_local_base_freq=20.0, rope_scaling=YARN)),
        ("phi3", rope(partial_rotary_factor=0.5)),
        ("phi3", older(partial_rotary_factor=0.25)),
        ("phi3", {"sliding_window": None}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("gpt2", {"layer_norm_epsilon": 0.01}),
        ("gpt2", {"activation_function": "relu"}),
        ("gpt2", {"num_attention_heads": 3}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("mixtral", {"sliding_window": 5}),
        ("mixtral", older() | {"num_experts_per_tok": 5}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
        ("bert", {"layer_norm_eps": 0.01}),
        ("bert", {"hidden_act": "gelu_new", "num_hidden_layers": 3}),
    ],
    ids=name_case,
)
def test_setting_that_changes_the_numbers(original, edited, family, config):
    results = assert_matches_transformers(edited(family, config))
    assert (results - results_of_original(original(family))).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"pretraining_tp": 3, "partial_rotary_factor": 0.5, "sliding_window": 4}),
        ("llama", {"head_dim": None, "hidden_act": "swish", "rope_scaling": None, "attention_dropout": 0.5}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("gemma2", {"hidden_act": "relu"}),
        ("gemma3_text", {"attn_logit_softcapping": 1.0}),
        ("mixtral", {"router_jitter_noise": 0.5}),
    ],
    ids=name_case,
)
def test_setting_that_the_family_does_not_use(original, edited, family, config):
    results = assert_matches_transformers(edited(family, config))
    assert torch.equal(results, results_of_original(original(family)))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "dtype": "bfloat16"}),
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True, "dtype": "float16"}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 6}),
        ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gpt2", {"n_inner": 50, "tie_word_embeddings": False}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_moe", {"save_options": {"save_original_format": False}}),
        ("mixtral", {"save_options": {"save_original_format": False}}),
        ("mixtral", {"save_options": {"max_shard_size": "200KB"}}),
        ("gemma3", {"save_options": {"save_original_format": False}, "final_logit_softcapping": 1.0}),
        ("bert", {"type_vocab_size": 3}),
    ],
    ids=name_case,
)
def test_setting_that_changes_the_weights(tmp_path, family, overrides):
    assert_matches_transformers(write_checkpoint(tmp_path, family, **overrides))


@pytest.mark.parametrize(
    "config",
    [
        rope(rope_type="longrope", partial_rotary_factor=0.75, **LONGROPE),
        rope(rope_type="longrope", partial_rotary_factor=0.75, factor=2.0, **LONGROPE),
        older(partial_rotary_factor=0.75, rope_scaling={"type": "su", **LONGROPE}),
    ],
    ids=["derived factor", "factor", "su"],
)
def test_longrope_switches_each_row_by_its_total_length(edited, config):
    folder = edited("phi3", config | {"original_max_position_embeddings": 20})
    assert load_model(folder)[1].refill_at == 20
    rows = [TOKENS[0][:20], TOKENS[1][:21]]
    expected = [reference_logits(folder, row) for row in rows]
    for row, position, logits in stepped_logits(folder, rows, [9, 10, 1, 1]):
        torch.testing.assert_close(logits, expected[row][position], atol=1e-4, rtol=0)


def test_padding_may_reach_past_the_learned_positions(tmp_path):
    write_checkpoint(tmp_path, "gpt2", max_position_embeddings=20)
    *_, (_, _, logits) = stepped_logits(tmp_path, [TOKENS[0][:20]], [16, 16])
    torch.testing.assert_close(logits, reference_logits(tmp_path, TOKENS[0][:20])[-1], atol=1e-4, rtol=0)


def test_a_row_of_only_padding_gives_numbers(original):
    model, _ = load_model(original("bert"))
    nothing = int32([[0, 0, 0]])
    assert model(nothing, nothing, nothing)["last_hidden_state"].isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_activations_give_float32_results_near_the_reference(original, family, dtype):
    results, reference = results_and_reference(original(family), dtype)
    roundings = 16
    torch.testing.assert_close(
        results, reference, atol=roundings * torch.finfo(dtype).eps * reference.abs().max(), rtol=0
    )
