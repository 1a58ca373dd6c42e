"""Adapters, against PEFT's own results."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import sharding
from sharding.bundle import open_bundle
from sharding.bundle.weights import weights_identity
from sharding.export.prepare import prepare
from sharding.frontends.fit import open_weights
from tests.support.adapters import write_adapter
from tests.support.bundles import export, exported, quantized, scratch_folder
from tests.support.checkpoints import reference_logits, reference_model, write_checkpoint
from tests.support.cli import shardc
from tests.support.hub_server import serve_hub
from tests.support.plans import write_config
from tests.support.quantized import write_quantized
from tests.support.running import assert_close, assert_generates_as_transformers, prompts_of
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

ALL = {"target_modules": "all-linear"}
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*o_proj": 7},
    "alpha_pattern": {"^model.*up_proj": 20},
}
(TOKENS,) = prompts_of(12)


def base_of(bundle):
    return bundle.with_name("checkpoint")


@functools.cache
def plain_adapter():
    folder = scratch_folder() / "adapter"
    return folder, write_adapter(reference_model(base_of(exported())), folder, **ALL)


def merged_logits(theta, folder):
    """Of transformers, on a checkpoint of the weights that shardc derives."""
    shutil.copytree(theta.checkpoint.location, folder)
    save_file({key: it.read() for key, it in theta.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    untied = {"tie_word_embeddings": False} if theta.untied else {}
    (folder / "config.json").write_text(json.dumps(config | untied))
    return reference_logits(folder, TOKENS)


@torch.no_grad()
def assert_merges_as_peft(folder, model, text="", **settings):
    before = model(torch.tensor([TOKENS])).logits[0]
    wanted = write_adapter(model, folder / "adapter", **settings)(torch.tensor([TOKENS])).logits[0]
    assert (wanted - before).abs().max() > 0.02
    theta = prepare(write_config(folder / "base", f"adapter: adapter\n{text}")).theta
    assert_close(merged_logits(theta, folder / "merged"), wanted, 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ALL | {"use_rslora": True} | PATTERNS),
        ("llama", {"target_modules": ["q_proj", "down_proj", *ENDS], "use_dora": True}),
        ("llama", {"target_modules": ENDS, "modules_to_save": ["norm", "input_layernorm"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ENDS, "layers_to_transform": [1]}),
        *(("llama", ALL | {"init_lora_weights": it}) for it in ("orthogonal", "mica", "nora")),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
        ("phi3", ALL),
        ("gpt2", ALL),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head", "wpe"], "use_dora": True}),
        ("gemma3", {"target_modules": r".*language_model.*_proj"}),
        ("mixtral", EXPERTS | {"rank_pattern": {"experts.down_proj": 3}}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"]}),
        # Its head is tied to its embedding.
        ("qwen3", {"target_modules": ["embed_tokens"]}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ENDS}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ENDS, "ensure_weight_tying": True}),
        ("qwen3", {"target_modules": ENDS, "ensure_weight_tying": True}),
        ("qwen3", {"target_modules": ["q_proj"], "trainable_token_indices": TOKENS[:3]}),
    ],
)
def test_the_merged_weights_give_pefts_logits(tmp_path, family, settings):
    assert_merges_as_peft(tmp_path, reference_model(write_checkpoint(tmp_path / "base", family)), **settings)


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("gpt_oss", {"intermediate_size": 48}, EXPERTS),  # square, and stored [inputs, outputs]
        swept("qwen2_moe", {"moe_intermediate_size": 48}, EXPERTS),
        swept("gpt_neox", {}, ALL),
        swept("deepseek_v3", {}, ALL),
    ],
)
def test_through_transformers(tmp_path, model_type, sizes, settings):
    assert_merges_as_peft(tmp_path, write_tiny(tmp_path / "base", model_type, **sizes), **settings)


@pytest.mark.parametrize("original", [True, False])
def test_square_experts_stored_singly_or_stacked(tmp_path, original):
    options = {"save_options": {"save_original_format": original}, "intermediate_size": 48}
    assert_merges_as_peft(
        tmp_path, reference_model(write_checkpoint(tmp_path / "base", "mixtral", **options)), **EXPERTS
    )


def test_the_option_needs_no_export_and_pack_keeps_it(tmp_path):
    bundle, (adapter, adapted) = exported(pipeline=2, tensor=2), plain_adapter()
    assert shardc("pack", bundle, "--adapter", adapter, "-o", tmp_path / "packed").exit_code == 0
    assert_generates_as_transformers(tmp_path / "packed", adapted, prompts_of(9))
    run = ("--tokens", "5,6,7", "--max-new-tokens", 8, "--ignore-eos")
    answer = shardc("run", bundle, "--adapter", adapter, *run).stdout
    assert shardc("run", tmp_path / "packed", *run).stdout == answer != shardc("run", bundle, *run).stdout
    with sharding.load(bundle, adapter=adapter) as model:
        (loaded,) = model.generate([[5, 6, 7]], max_new_tokens=8, ignore_eos=True)
    assert ",".join(map(str, loaded.tokens)) == answer.strip()
    assert shardc("verify", tmp_path / "packed", "--reference", "transformers").exit_code == 0
    assert shardc("verify", bundle, "--adapter", adapter).exit_code == 0
    assert "+adapter:" in weights_identity(open_bundle(tmp_path / "packed"), None)


@pytest.mark.sweep
def test_the_option_finds_experts_by_what_the_manifest_holds_and_goes_before_quantize(tmp_path):
    bundle = quantized("mixtral", "int8", implementation="transformers")
    model = write_adapter(
        reference_model(base_of(bundle)), tmp_path / "adapter", **EXPERTS
    ).merge_and_unload()
    model.bfloat16().save_pretrained(tmp_path / "merged")
    mine = open_weights(open_bundle(bundle, tmp_path / "adapter"), None).quantized
    theirs, base = (open_weights(open_bundle(bundle), it).quantized for it in (tmp_path / "merged", None))
    for key in (it for it in mine if ".experts." in it):
        assert (
            (mine[key].read() == theirs[key].read()).mean()
            > 0.98
            > (mine[key].read() == base[key].read()).mean()
        )


def test_a_config_unties_a_head_and_the_option_says_so(tmp_path):
    base = write_checkpoint(tmp_path / "base", "llama", tie_word_embeddings=True)
    adapted = write_adapter(reference_model(base), tmp_path / "adapter", target_modules=["embed_tokens"])
    bundle = export(tmp_path, "base", adapter="adapter")
    assert_generates_as_transformers(bundle, adapted, prompts_of(9))
    assert shardc("verify", bundle, "--reference", "transformers").exit_code == 0
    other = write_adapter(reference_model(base), tmp_path / "other", **ALL)
    assert shardc("pack", bundle, "--adapter", tmp_path / "other", "-o", tmp_path / "packed").exit_code == 0
    assert_generates_as_transformers(tmp_path / "packed", other, prompts_of(9))
    write_adapter(
        reference_model(base_of(gpt2 := quantized("gpt2"))), tmp_path / "head", target_modules=["lm_head"]
    )
    result = shardc("run", gpt2, "--adapter", tmp_path / "head", "--tokens", "1")
    assert (result.exit_code, "holds them as one tied weight" in result.stderr) == (2, True)


def test_from_the_hub_only_the_header_is_read_to_export(tmp_path):
    adapter, adapted = plain_adapter()
    with serve_hub(tmp_path / "home") as hub:
        commit = hub.publish("org/lora", adapter)
        bundle = export(tmp_path, base_of(exported()), adapter="hf://org/lora")
        assert open_bundle(bundle).manifest.weights.adapter == f"hf://org/lora@{commit}"
        assert not hub.downloaded()
        assert_generates_as_transformers(bundle, adapted, prompts_of(9))


Q = "base_model.model.model.layers.0.self_attn.q_proj"


def changed_adapter(folder, settings=(), tensors=lambda it: it):
    shutil.copytree(plain_adapter()[0], folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(settings)))
    save_file(tensors(load_file(weights)), weights)
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, '`peft_type` in adapter_config.json is "IA3"'),
        *(
            ({"init_lora_weights": it}, "changes the base")
            for it in ("pissa_niter_4", "olora", "loftq", "corda")
        ),
        ({"alora_invocation_tokens": [1]}, "`alora_invocation_tokens`"),
        ({"layer_replication": [[0, 2]]}, "`layer_replication`"),
        ({"use_dora": True}, "has no `lora_magnitude_vector`"),
        ({"r": 8}, "has rank 4, but adapter_config.json gives it 8"),
        ({"lora_alpha": "16"}, "write it without quotes"),
        ({"alpha_pattern": {"(": 1}}, "is not a pattern"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    result = shardc(
        "run", exported(), "--adapter", changed_adapter(tmp_path / "a", settings), "--tokens", "1"
    )
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: {}, "holds no tensors"),
        (
            lambda it: {key.replace("layers.3", "layers.4"): own for key, own in it.items()},
            "`model.layers.4.",
        ),
        (
            lambda it: {key: own for key, own in it.items() if key != f"{Q}.lora_B.weight"},
            f"`{Q}.lora_A.weight` is not",
        ),
        (lambda it: it | {f"{Q}.lora_E": np.ones(4, np.float32)}, f"`{Q}.lora_E` is for"),
        (
            lambda it: it | {f"{Q}.lora_A.other.weight": it[f"{Q}.lora_A.weight"]},
            "two tensors for one weight",
        ),
        (lambda it: it | {f"{Q}.lora_A.weight": np.ones((4, 9), np.float32)}, "but their weight is [72, 72]"),
        (lambda it: it | {f"{Q}.lora_A.weight": it[f"{Q}.lora_A.weight"] * np.nan}, "holds NaN"),
        (lambda it: it | {"base_model.model.lm_head.weight": np.ones((103, 72), np.float32)}, "was resized"),
    ],
)
def test_every_tensor_finds_its_weight_or_is_named(tmp_path, change, message):
    result = shardc(
        "run", exported(), "--adapter", changed_adapter(tmp_path / "a", (), change), "--tokens", "1"
    )
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_adapter_that_was_never_trained_is_warned_of(tmp_path):
    adapter = changed_adapter(
        tmp_path / "a", (), lambda it: {key: own * ("_A" in key) for key, own in it.items()}
    )
    result = shardc("run", exported(), "--adapter", adapter, "--tokens", "1", "--max-new-tokens", 1)
    assert (result.exit_code, "is all zeros" in result.stderr) == (0, True)


def test_a_base_that_is_stored_quantized_is_refused(tmp_path):
    stored, _ = write_quantized(base_of(exported()), tmp_path, "fp8-channel")
    result = shardc("plan", write_config(stored, f"adapter: {plain_adapter()[0]}"))
    assert (result.exit_code, "which is stored quantized" in result.stderr) == (2, True)
