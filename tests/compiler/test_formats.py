"""Each weight format through compiled modules on uneven ranks, against its twin in transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.quantized import write_quantized
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

# Four heads and five groups, which three ranks cannot share evenly.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"intermediate_size": 160, "num_hidden_layers": 2}
UNEVEN = {"pipeline": 2, "tensor": 3}
PROMPTS = prompts_of(1, 37)


def loaded(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def edit(folder, change, **settings):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({key: it.contiguous() for key, it in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def stages_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())["stages"]


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        ("llama", "awq"),
        swept("llama", "gptq-ordered"),
        pytest.param("mixtral", "gptq", marks=pytest.mark.formats),
        swept("starcoder2", "ct-nvfp4"),
        *(
            pytest.param("llama", scheme, marks=pytest.mark.formats)
            for scheme in ("gptq-v2", "gptq-8", "gptq-2", "int4-ordered", "fp8-e8m0", "ct-mxfp4", "ct-mxfp8")
        ),
        pytest.param("mixtral", "awq", marks=pytest.mark.formats),
        pytest.param("mixtral", "modelopt-nvfp4", marks=pytest.mark.formats),
    ],
)
def test_a_format_gives_its_twins_logits(tmp_path, model_type, scheme):
    write_tiny(tmp_path / "source", model_type, **SIZES)
    quantized, twin = write_quantized(tmp_path / "source", tmp_path, scheme, group=32, block=(32, 32))
    stages = [{"layers": "0", "devices": [0, 1, 2]}, {"layers": "1", "devices": [3]}]
    bundle = export(tmp_path, quantized, stages=stages)
    assert stages_of(bundle)[0]["imports"] == ["comm.all_reduce"]
    assert_generates_as_transformers(bundle, loaded(twin), PROMPTS)


@pytest.mark.formats
def test_modelopts_settings_may_be_in_their_own_file_and_outlive_an_upgrade(tmp_path):
    write_tiny(tmp_path / "source", "llama", **SIZES)
    quantized, twin = write_quantized(tmp_path / "source", tmp_path, "modelopt-nvfp4")
    edit(quantized, len, quantization_config=None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (quantized / "hf_quant_config.json").write_text(json.dumps(settings))
    bundle = export(tmp_path, quantized, parallel=UNEVEN)
    assert shardc("pack", bundle, "-o", tmp_path / "packed").exit_code == 0
    assert shardc("upgrade", tmp_path / "packed", "-o", tmp_path / "again").exit_code == 0
    assert_generates_as_transformers(tmp_path / "again", loaded(twin), PROMPTS)


@pytest.mark.sweep
def test_gpt_oss_in_mxfp4(tmp_path):
    sizes = SIZES | {"layer_types": ["sliding_attention", "full_attention"]}
    model, generator = write_tiny(tmp_path / "model", "gpt_oss", **sizes), torch.Generator().manual_seed(0)

    def quantize(tensors):
        for key in [it for it in tensors if it.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            model.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit(tmp_path / "model", quantize, quantization_config={"quant_method": "mxfp4"})
    bundle = export(tmp_path, "model", parallel=UNEVEN)
    assert_generates_as_transformers(bundle, model, PROMPTS)
    assert shardc("upgrade", bundle, "-o", tmp_path / "again").exit_code == 0
    assert stages_of(tmp_path / "again") == stages_of(bundle)


@pytest.mark.formats
def test_stacked_fp8_experts_that_are_held_transposed(tmp_path):
    sizes = SIZES | {"intermediate_size_mlp": 160, "num_hidden_layers": 4}
    model = write_tiny(tmp_path / "model", "llama4_text", **sizes)

    def quantize(tensors):
        for key in [it for it in tensors if it.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            blocks = tensors[key].unflatten(2, (-1, 32)).unflatten(1, (-1, 32))
            scale = blocks.abs().amax((2, 4), keepdim=True) / 448
            values = (blocks / scale).to(torch.float8_e4m3fn)
            model.get_parameter(key).data = (values.float() * scale).view(tensors[key].shape)
            tensors |= {key: values.view(tensors[key].shape), f"{key}_scale_inv": scale.squeeze((2, 4))}

    edit(
        tmp_path / "model",
        quantize,
        quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]},
    )
    assert_generates_as_transformers(export(tmp_path, "model", parallel=UNEVEN), model, PROMPTS)


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", ["fp8-block", pytest.param("awq", marks=pytest.mark.formats)])
def test_latent_attention_never_expands_its_weight(tmp_path, scheme):
    sizes = {"hidden_size": 64, "kv_lora_rank": 48, "q_lora_rank": 16, "num_hidden_layers": 2}
    sizes |= {"qk_nope_head_dim": 16, "v_head_dim": 16, "intermediate_size": 80, "moe_intermediate_size": 48}
    write_tiny(tmp_path / "source", "deepseek_v3", **sizes, qk_rope_head_dim=8, head_dim=8)
    quantized, twin = write_quantized(tmp_path / "source", tmp_path, scheme)
    bundle = export(tmp_path, quantized, "--emit-mlir", parallel={"tensor": 3})
    texts = [path.read_text() for path in bundle.rglob("*.mlir")]
    assert texts
    assert not any(f"tensor<{shape}x48xf32>" in text for text in texts for shape in ("64", "2x32", "2x16"))
    assert_generates_as_transformers(bundle, loaded(twin), PROMPTS)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("q_proj.g_idx", torch.arange(64).int() % 2, "no activation order is declared"),
        ("q_proj.bias", torch.ones(128), "is not zero"),
        ("q_proj.bias", torch.zeros(128), None),
    ],
)
def test_what_gptq_stores_in_vain_is_checked_when_it_is_at_hand(tmp_path, key, tensor, message):
    write_tiny(tmp_path / "source", "llama", **SIZES)
    quantized, _ = write_quantized(tmp_path / "source", tmp_path, "gptq", group=32)
    edit(quantized, lambda tensors: tensors.update({f"model.layers.1.self_attn.{key}": tensor}))
    result = shardc("run", export(tmp_path, quantized), "--tokens", "3")
    assert result.exit_code == (2 if message else 0)
    assert (message or "") in " ".join(result.stderr.split())
