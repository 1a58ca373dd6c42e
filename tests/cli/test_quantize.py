"""`quantize`, from a config to the numbers of really compiled modules."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from sharding.bundle import open_bundle, progress
from sharding.export.prepare import prepare
from sharding.frontends.fit import open_weights
from sharding.frontends.quantized_variants import quantized_variants
from sharding.frontends.traced_uses import traced_uses
from sharding.plan.report.weight_groups import spell_type
from sharding.theta import storage
from tests.support.bundles import export, exported, quantized
from tests.support.checkpoints import FAMILIES, reference_logits, write_checkpoint
from tests.support.cli import shardc
from tests.support.plans import write_config, write_smollm2_shape
from tests.support.quantized import write_quantized
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sparse import write_sparse_llama
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny


def twin_of(bundle, folder):
    """A float checkpoint of the numbers that the bundle's weights stand for."""
    theta = open_weights(open_bundle(bundle), None)
    shutil.copytree(theta.checkpoint.location, folder)
    tensors = {key: theta.quantized.get(key, it).read().astype(np.float32) for key, it in theta.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def formats_of(weights, text):
    outline = prepare(write_config(weights, text)).plan.outline
    return {
        it.name.removeprefix("model.").removesuffix(".weight"): spell_type(it.tensor)
        for it in outline.weights
    }


@pytest.mark.parametrize(
    ("family", "format", "implementation"),
    [
        ("llama", "int4", "auto"),
        ("gpt2", "int4", "auto"),
        ("mixtral", "int8", "transformers"),
        *(swept(it, format, "auto") for it in FAMILIES if it != "bert" for format in ("int4", "int8", "fp8")),
        *(swept(it, "int4", "transformers") for it in ("gpt2", "gemma2", "qwen3_moe", "phi3")),
    ],
)
def test_the_modules_compute_with_the_quantized_weights(tmp_path, family, format, implementation):
    bundle = quantized(family, format, implementation=implementation)
    assert_generates_as_transformers(bundle, twin_of(bundle, tmp_path / "twin"), prompts_of(19, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "bert"])
def test_in_bfloat16(family, format):
    result = shardc("verify", quantized(family, format, dtype="bfloat16"))
    assert result.exit_code == 0, result.output


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "qwen3_next", "llama4_text", "gpt_neox"])
def test_further_types_of_transformers(tmp_path, model_type):
    write_tiny(tmp_path / "checkpoint", model_type)
    settings = {"quantize": {"format": "int4", "group": 8}, "parallel": {"tensor": 2}}
    result = shardc("verify", export(tmp_path, "checkpoint", **settings), "--reference", "transformers")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("reference", ["torch", "transformers"])
def test_verify_passes_and_reports_the_cost(tmp_path, reference):
    bundle, (tokens,) = quantized(), prompts_of(40)
    save_file({"input_ids": np.array([tokens])}, tmp_path / "inputs")
    result = shardc("verify", bundle, "--inputs", tmp_path / "inputs", "--reference", reference, "--json")
    report = json.loads(result.stdout)
    assert report["ok"]
    p, q = (
        reference_logits(it, tokens).log_softmax(-1)
        for it in (bundle.with_name("checkpoint"), twin_of(bundle, tmp_path / "twin"))
    )
    cost = report["quantization"]
    assert cost["kl_divergence"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert cost["top_token_agreement"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()))
    assert cost["tokens"] == 40


def test_verify_has_a_text_of_its_own():
    assert "top-token agreement, over 256 tokens of a sample text" in shardc("verify", quantized()).stdout


def test_a_packed_bundle_needs_no_checkpoint_and_can_be_upgraded(tmp_path):
    copy = shutil.copytree(quantized().parent, tmp_path / "copy")
    twin = twin_of(copy / "bundle", tmp_path / "twin")
    assert shardc("pack", copy / "bundle", "-o", tmp_path / "packed").exit_code == 0
    shutil.rmtree(copy)
    assert_generates_as_transformers(tmp_path / "packed", twin, prompts_of(5))
    result = shardc("upgrade", tmp_path / "packed", "-o", tmp_path / "upgraded")
    assert result.exit_code == 0, result.output
    assert open_bundle(tmp_path / "upgraded").manifest == open_bundle(tmp_path / "packed").manifest


def test_the_plan_and_the_export_read_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(storage.FileStorage, "copy", None)
    bundle = export(tmp_path, quantized().with_name("checkpoint"), quantize="int4", parallel={"tensor": 2})
    planned = json.loads(shardc("plan", tmp_path / "plan.yaml", "--json").stdout)["devices"]
    for device, row in zip(open_bundle(bundle).manifest.devices, planned, strict=True):
        held = (np.prod(it.shape) * np.dtype(it.dtype).itemsize for it in device.parameters if it.pieces)
        assert sum(held) == row["weight_bytes"]


def test_a_long_derivation_reports_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    said = shardc("pack", quantized(), "-o", tmp_path / "packed").stderr
    counts = re.findall(r"deriving the weights: (.*) of (.*)", said)
    assert counts[0][0] != counts[-1][0] == counts[-1][1]


def test_70b_fits_four_cards_of_24_gb(tmp_path):
    config = write_config(write_sparse_llama(tmp_path / "70B", "70B"), "parallel: {tensor: 4}\nmemory: 24GB")
    assert shardc("plan", config).exit_code == 1
    assert shardc("plan", config, "--set", "quantize=int4").exit_code == 0


@pytest.mark.parametrize("implementation", ["builtin", "transformers"])
def test_what_stays_and_what_gets_8_bits(tmp_path, implementation):
    weights = write_checkpoint(tmp_path / "moe", "qwen3_moe", num_experts=16, moe_intermediate_size=32)
    formats = formats_of(weights, f"quantize: int4\nimplementation: {implementation}")
    assert {name for name, it in formats.items() if it == "int8"} == {"embed_tokens", "lm_head"}
    kept = {name.split(".")[-1] for name, it in formats.items() if it == "float32"}
    assert kept == {"gate", "norm", "q_norm", "k_norm", "input_layernorm", "post_attention_layernorm"}
    assert {it for name, it in formats.items() if ".experts." in name} == {"int4"}


def test_rules_and_a_tie(tmp_path):
    rules = '{"*.self_attn.*": fp8, "*.o_proj.weight": int8, "lm_head.*": none}'
    formats = formats_of(write_smollm2_shape(tmp_path / "w"), f"quantize: {{format: int4, rules: {rules}}}")
    names = ("layers.3.self_attn.q_proj", "layers.3.self_attn.o_proj", "layers.3.mlp.up_proj", "embed_tokens")
    assert [formats[it] for it in names] == ["float8_e4m3fn", "int8", "int4", "bfloat16"]
    assert formats_of(tmp_path / "w", "quantize: int4")["layers.3.self_attn.v_proj"] == "int8"


def test_a_setting_goes_over_the_short_form(tmp_path):
    config = write_config(write_smollm2_shape(tmp_path / "w"), "quantize: int4")
    weights = prepare(
        config, settings=["quantize.group=64", "quantize.rules.*.up_proj.weight=none"]
    ).plan.outline
    blocks = {
        it.name.split(".")[-2]: getattr(it.tensor.quantization, "block", None) for it in weights.weights
    }
    assert (blocks["down_proj"], blocks["up_proj"]) == ((1, 64), None)
    assert prepare(config, settings=["quantize=none"]).plan.config.quantize is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int3", "`quantize` must be int8, fp8, int4 or none, not `int3`"),
        ("{group: 64}", "`format` is missing"),
        ("{format: int4, group: 20}", "`group` must be a multiple of 8, not 20"),
        ("{format: int4, rules: {o_proj: int8}}", "the rule `o_proj` matches no weight"),
        ('{format: int4, rules: {"*norm*": int8}}', "matches only weights that cannot be quantized"),
        ('{format: int4, rules: {"*": none}}', "leaves every weight of this model as it is"),
    ],
)
def test_refusals(tmp_path, text, message):
    result = shardc("plan", write_config(write_smollm2_shape(tmp_path / "w"), f"quantize: {text}"))
    assert result.exit_code == 2
    assert message in result.stderr
    assert "plan.yaml:2" in result.stderr


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    stored, _ = write_quantized(exported().with_name("checkpoint"), tmp_path, "fp8-channel")
    result = shardc("plan", write_config(stored, "quantize: int4"))
    assert (result.exit_code, "is stored quantized already" in result.stderr) == (2, True)


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "gpt2", "bert", swept("phi3"), swept("qwen3_moe")])
def test_a_family_names_the_uses_that_its_graph_has(tmp_path, family):
    front_end = prepare(write_config(write_checkpoint(tmp_path / "w", family))).front_end
    assert front_end.uses == traced_uses(front_end.graph)
    assert any(it.gain for it in front_end.uses.values())


def test_transformers_norms_are_found_with_what_they_add(tmp_path):
    config = write_config(write_checkpoint(tmp_path / "w", "gemma2"))
    own, theirs = (
        prepare(config, settings=[f"implementation={it}"]).front_end for it in ("builtin", "transformers")
    )
    assert own.uses == theirs.uses


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_fine_tune_in_a_narrower_dtype(tmp_path, dtype):
    tuned = write_checkpoint(tmp_path / "tuned", "llama", dtype=dtype, seed=1)
    result = shardc("pack", exported(), "--weights", tuned, "-o", tmp_path / "packed")
    assert (result.exit_code, "warning" in result.stderr) == (0, False)
    assert_generates_as_transformers(tmp_path / "packed", tuned, prompts_of(5))


@pytest.mark.parametrize("loses", [False, True])
def test_a_fine_tune_in_a_wider_dtype_warns_if_it_loses_digits(tmp_path, loses):
    tuned = write_checkpoint(tmp_path / "tuned", "llama", seed=1, num_hidden_layers=2)
    if not loses:
        tensors = load_file(tuned / "model.safetensors")
        exact = {key: torch.from_numpy(it).bfloat16().float().numpy() for key, it in tensors.items()}
        save_file(exact, tuned / "model.safetensors")
    result = shardc("run", quantized(), "--weights", tuned, "--tokens", "1,2", "--max-new-tokens", 1)
    assert (result.exit_code, result.stderr.count("to the bundle's bfloat16 loses digits")) == (0, loses)


def test_the_variants_that_init_may_offer(tmp_path):
    front_end = prepare(write_config(write_smollm2_shape(tmp_path / "w"))).front_end
    sizes = {
        config.quantize.format: sum(it.tensor.nbytes for it in outline.weights if it.layer == 0)
        for config, outline in quantized_variants(front_end)
    }
    assert list(sizes) == ["int8", "int4"]
    assert sizes["int4"] / sizes["int8"] == pytest.approx((4.625 * 31 + 8.25) / (8.25 * 32), 1e-3)
