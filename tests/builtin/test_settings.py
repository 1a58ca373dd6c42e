"""Reading config.json: defaults, spellings and refusals."""

import json
import subprocess
import sys

import pytest
import transformers

from sharding.errors import InputError
from sharding.frontends.builtin.settings import READERS, read_settings

YARN = {"rope_type": "yarn", "factor": 4.0}


def settings_of(family, **config):
    return read_settings({"model_type": family, **config})


@pytest.mark.parametrize("family", READERS)
def test_absent_keys_have_the_defaults_of_transformers(family):
    spelled_out = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert settings_of(family) == read_settings(spelled_out)


@pytest.mark.parametrize("family", READERS)
def test_compiled_settings_survive_json(family):
    compiled = settings_of(family).as_json()
    assert json.loads(json.dumps(compiled)) == compiled


def test_compiled_settings_are_the_same_in_any_spelling():
    old = settings_of("llama", rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    new = settings_of(
        "llama",
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
        hidden_act="swish",
        hidden_size=4096.0,
        head_dim=128,
        max_position_embeddings=9000,
        eos_token_id=7,
    )
    assert json.dumps(old.as_json()) == json.dumps(new.as_json())


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rope_theta", 5e5),
        ("llama", "rms_norm_eps", 1e-3),
        ("llama", "tie_word_embeddings", True),
        ("llama", "hidden_act", "gelu"),
        ("mistral", "sliding_window", 8),
        ("gemma2", "attn_logit_softcapping", 5.0),
        ("mixtral", "num_experts_per_tok", 1),
        ("gpt2", "layer_norm_epsilon", 0.1),
        ("bert", "layer_norm_eps", 0.1),
    ],
)
def test_compiled_settings_name_the_key_that_differs(family, key, value):
    before, after = settings_of(family).as_json(), settings_of(family, **{key: value}).as_json()
    assert [name.split(".")[-1] for name in after if before[name] != after[name]] == [key]


def test_yarn_extends_the_context():
    assert settings_of("qwen2", rope_scaling=YARN).max_context == 4 * 32768


@pytest.mark.parametrize(
    ("family", "config", "key", "problem"),
    [
        ("falcon", {}, "model_type", 'is "falcon", which is not implemented'),
        (["llama"], {}, "model_type", 'is ["llama"], which is not implemented'),
        ("llama", {"hidden_act": "xielu"}, "hidden_act", 'is "xielu", which is not implemented'),
        ("llama", {"hidden_act": ["silu"]}, "hidden_act", "must be a name in quotes"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type", "not implemented"),
        ("llama", {"rope_parameters": {"rope_type": "su"}}, "rope_parameters.rope_type", "not implemented"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling", "must be an object"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor", "is absent"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor", "is absent"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type", "is absent"),
        ("llama", {"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor", "is 0.5"),
        (
            "qwen2",
            {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e6}},
            "rope_parameters.rope_theta",
            "is 1000000.0, but `rope_scaling` replaces it by 10000.0",
        ),
        ("qwen3", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention", "is {}"),
        ("llama", {"rope_theta": 1}, "rope_theta", "must be a number above 1"),
        ("llama", {"rope_theta": float("inf")}, "rope_theta", "is Infinity"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps", 'is "1e-5", but must be a number'),
        ("llama", {"hidden_size": None}, "hidden_size", "is null, but must be a whole number"),
        ("llama", {"hidden_size": 64.5}, "hidden_size", "must be a whole number"),
        ("llama", {"vocab_size": True}, "vocab_size", "is true, but must be a whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads", "at least 1"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers", "must be at most 10,000"),
        (
            "llama",
            {"num_key_value_heads": 5},
            "num_key_value_heads",
            "a divisor of `num_attention_heads`, 32",
        ),
        ("llama", {"head_dim": 7}, "head_dim", "rotated in pairs"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings", "must be true or false"),
        ("llama", {"is_causal": False}, "is_causal", "not implemented"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config", "not implemented"),
        ("mistral", {"sliding_window": -1}, "sliding_window", "at least 1"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types", "has 1 entries"),
        ("qwen2", {"layer_types": ["linear_attention"] * 32}, "layer_types", 'holds "linear_attention"'),
        ("qwen2", {"layer_types": ["sliding_attention"] * 32}, "use_sliding_window", "must be true"),
        ("gemma2", {"sliding_window": None}, "sliding_window", "is null"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention", "not implemented"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta", "is 5"),
        ("gemma3_text", {"rope_scaling": {"type": "linear"}}, "rope_scaling.type", 'is "linear"'),
        ("gemma3", {"text_config": {"head_dim": "x"}}, "text_config.head_dim", "whole number"),
        ("phi3", {"partial_rotary_factor": 1.5}, "partial_rotary_factor", "a share of a head's 96"),
        (
            "phi3",
            {"rope_scaling": {"type": "su", "short_factor": [1]}},
            "rope_scaling.short_factor",
            "for 48",
        ),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act", "not implemented"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok", "must be at most 8"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers", "a list of layer numbers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention", "not implemented"),
        ("gpt2", {"n_head": 7}, "n_head", "a divisor of the hidden size, 768"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type", "not implemented"),
        ("bert", {"is_decoder": True}, "is_decoder", "not implemented"),
    ],
)
def test_refusal_names_the_key(family, config, key, problem):
    with pytest.raises(InputError) as refusal:
        settings_of(family, **config)
    assert refusal.value.message.startswith(f"`{key}` in config.json ")
    assert problem in refusal.value.message
    assert refusal.value.hint


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        ({}, "`model.factory`"),
        ({"model_type": "gemma"}, "`model.factory`"),
        ({"model_type": "Llama "}, "`llama`?"),
        ({"model_type": "llama", "hidden_act": "SiLU"}, "did you mean `silu`?"),
        ({"model_type": "llama", "rms_norm_eps": "1e-05"}, "without quotes"),
    ],
)
def test_refusal_has_a_way_out(config, hint):
    with pytest.raises(InputError) as refusal:
        read_settings(config)
    assert hint in refusal.value.hint


@pytest.mark.parametrize("family", READERS)
def test_any_value_is_read_or_refused(family):
    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    odd_values = [
        None,
        True,
        0,
        -1,
        1,
        0.5,
        1e-320,
        1e38,
        10**400,
        float("nan"),
        "",
        "x",
        [],
        [[]],
        {},
        {"a": 1},
    ]
    scalings = [
        YARN
        | dict.fromkeys(("beta_fast", "mscale", "mscale_all_dim", "original_max_position_embeddings"), 2),
        {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 2},
    ]
    edits = [{key: value} for key in config for value in odd_values]
    edits += [
        {"rope_scaling": each | {key: value}} for each in scalings for key in each for value in odd_values
    ]
    for edit in edits:
        try:
            settings = read_settings(config | edit)
        except InputError:
            continue
        json.dumps(settings.as_json(), allow_nan=False)


def test_settings_and_binding_import_no_torch():
    program = "import sys, sharding.frontends.builtin.binding; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
