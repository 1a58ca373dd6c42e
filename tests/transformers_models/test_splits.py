"""Other sizes and settings of each kind of layer. The ranks' graphs run in torch, which is quick."""

import pytest
import torch
import transformers
import yaml

from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.stage_mlir import StageMlir
from sharding.export.prepare import prepare
from tests.support.interpreter import run_plan
from tests.support.running import assert_close, prompts_of
from tests.support.stepping import flat_tensors
from tests.support.tiny_models import LAYERS, write_tiny

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def prepared(folder, **parallel):
    config = {"weights": "model", "implementation": "transformers", "parallel": parallel}
    (folder / "plan.yaml").write_text(yaml.safe_dump(config))
    return prepare(folder / "plan.yaml")


@torch.no_grad()
def assert_right_without_gathers(export, model):
    tokens, count = torch.tensor(prompts_of(18, 18)), torch.tensor([18, 5]).int()
    inputs = flat_tensors(tokens, [0, 0], count, [[3, 1], [0, 2]], slots=[1, 0], wanted=[17, 22])
    sizes = {"batch": 2, "step": 23, "outputs": 2, "table": 2, "pages": 4, "slots": 2}
    got, gathers = run_plan(export.plan, export.front_end.graph, inputs, sizes)
    assert_close(got["logits"], model(input_ids=tokens, use_cache=False).logits[[0, 1], count - 1], 1e-4)
    assert not gathers


@pytest.mark.parametrize(
    ("model_type", "settings", "parallel"),
    [
        (
            "falcon",
            {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
            {"tensor": 4},
        ),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, {"tensor": 2}),
        ("falcon", {"multi_query": True}, {"tensor": 4}),
        ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}, {"tensor": 4}),
        ("phi", {"qk_layernorm": True}, {"tensor": 4}),
        ("starcoder2", {"sliding_window": 5, "num_key_value_heads": 2}, {"tensor": 5}),
        ("gemma2", {"attn_logit_softcapping": 2.0}, {"tensor": 2}),
        ("cohere2", {"num_key_value_heads": 1}, {"tensor": 4}),
        ("smollm3", {"rope_parameters": YARN}, {"tensor": 3}),
        ("llama", {"rope_parameters": LLAMA3}, {"tensor": 6}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}, {}),
        (
            "deepseek_v3",
            {"q_lora_rank": None, "rope_parameters": YARN | {"mscale_all_dim": 1.0}},
            {"tensor": 4},
        ),
        ("deepseek_v3", {"rope_interleave": False, "n_shared_experts": 2}, {"tensor": 3, "experts": True}),
        ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}, {"tensor": 3, "experts": True}),
        ("gpt_oss", {}, {"tensor": 3, "experts": True}),
        ("llama4_text", {"interleave_moe_layer_step": 2}, {"tensor": 3, "experts": True}),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 6}, {"tensor": 4}),
        ("mamba2", {"n_groups": 1}, {"tensor": 4}),
        ("granitemoehybrid", {"mamba_n_groups": 3, "mamba_proj_bias": True}, {"tensor": 2}),
        ("nemotron_h", {"n_groups": 2}, {"tensor": 3}),
        ("minimax_m2", {}, {"tensor": 2}),
        ("olmo3", {}, {"tensor": 4}),
        ("glm_moe_dsa", {"index_topk": 4}, {"pipeline": 2, "tensor": 2}),
        ("deepseek_v4", {}, {"tensor": 3}),
        ("qwen4_moe", {"indexer_budget": 4, "indexer_compress_ratio": 2}, {"tensor": 2}),
        ("kimi_linear", {}, {"tensor": 3}),
        ("gemma4_unified", {}, {"tensor": 2}),
    ],
)
def test_other_settings_and_uneven_ranks(tmp_path, model_type, settings, parallel):
    model = write_tiny(tmp_path / "model", model_type, **settings)
    assert_right_without_gathers(prepared(tmp_path, **parallel), model)


@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v3", "qwen3_next", "gpt_neox"])
def test_a_standard_layer_takes_two_all_reduces(tmp_path, model_type):
    write_tiny(tmp_path / "model", model_type)
    export = prepared(tmp_path, tensor=2)
    (stage,) = export.plan.stages
    record, _ = StageMlir(export.front_end.graph, export.plan).of(stage, resolve_target(stage.target))
    assert record.collectives["all_reduce"] == 2 * LAYERS + 1  # the embedding takes one


def test_latent_attention_keeps_the_latent(tmp_path):
    config = write_tiny(tmp_path / "model", "deepseek_v3").config
    states = prepared(tmp_path).plan.outline.states
    assert {torch.Size(it.shape).numel() // 16 for it in states} == {
        config.kv_lora_rank + config.qk_rope_head_dim
    }


def test_of_a_model_with_a_vision_tower_the_text_model_is_exported(tmp_path):
    text = write_tiny(tmp_path / "text", "gemma3_text").config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 2}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "model")
    export = prepared(tmp_path, pipeline=2, tensor=2)
    assert export.plan.outline.notes == (
        "exporting the text model, and leaving out `multi_modal_projector`, `vision_tower`",
    )
    assert_right_without_gathers(export, model)
