"""The largest models in the formats and with the extra layers that they are published with."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.bundles import export
from tests.support.packers import E2M1
from tests.support.quantized import write_quantized
from tests.support.stepping import largest_error
from tests.support.tiny_models import write_tiny

SIZES = {"hidden_size": 64, "moe_intermediate_size": 64}
LAYERS_ONLY = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "compressed_sparse_attention"]}


def respelled(tensors, ending):
    return {key.replace("weight_scale_inv", ending): it for key, it in tensors.items()}


def as_deepseek_v4(tensors, twin, config):
    """Experts of two FP4 numbers to an int8, declared outside the section on quantization."""
    generator, tensors = torch.Generator().manual_seed(0), respelled(tensors, "scale")
    for key in [it for it in twin if ".ffn.experts." in it]:
        rows, columns = twin[key].shape
        codes = torch.randint(16, (rows, columns), generator=generator)
        scale = torch.randint(-6, -3, (rows, columns // 32), generator=generator).exp2()
        tensors[key] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        tensors[key.replace(".weight", ".scale")] = scale.to(torch.float8_e8m0fnu)
        twin[key] = E2M1[codes] * scale.repeat_interleave(32, 1)
    config["expert_dtype"] = "fp4"
    return tensors | copy_of_layer(tensors, "mtp.0.")


def as_deepseek_v32(tensors, twin, config):
    return tensors | copy_of_layer(tensors, "model.layers.4.")


def as_mistral(tensors, twin, config):
    return respelled(tensors, "qscale_weight") | copy_of_layer(tensors, "mtp_dspark.layers.0.")


def as_qwen4(tensors, twin, config):
    """The shards of the table of n-grams share one scale."""
    shards = [key for key in twin if ".shard_" in key]
    for key in shards:
        tensors[key] = (twin[key] * 64).to(torch.float8_e4m3fn)
        twin[key] = tensors[key].float() / 64
        del tensors[f"{key}_scale_inv"]
    tensors[f"{shards[0].rpartition('.shard_')[0]}.weight_scale"] = torch.tensor([1 / 64])
    return tensors | copy_of_layer(tensors, "mtp.layers.0.")


def copy_of_layer(tensors, prefix):
    """A layer that predicts further tokens, which no export reads."""
    return {
        prefix + key.partition("layers.1.")[2]: it.clone()
        for key, it in tensors.items()
        if "layers.1." in key
    }


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "scheme", "publish", "settings"),
    [
        ("deepseek_v4", "fp8-e8m0", as_deepseek_v4, LAYERS_ONLY | {"mlp_layer_types": ["hash_moe", "moe"]}),
        ("deepseek_v32", "fp8-block", as_deepseek_v32, {}),
        ("mistral_large4", "fp8-block", as_mistral, {}),
        ("qwen4_moe", "fp8-block", as_qwen4, {}),
    ],
)
def test_published_form_gives_its_twins_logits(tmp_path, model_type, scheme, publish, settings):
    kind = type(write_tiny(tmp_path / "source", model_type, **SIZES, **settings))
    quantized, twin = write_quantized(tmp_path / "source", tmp_path, scheme, block=(4, 4))
    config, plain = json.loads((quantized / "config.json").read_text()), load_file(twin / "model.safetensors")
    save_file(
        publish(load_file(quantized / "model.safetensors"), plain, config), quantized / "model.safetensors"
    )
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    (quantized / "config.json").write_text(json.dumps(config))
    model = kind.from_pretrained(twin, attn_implementation="eager", experts_implementation="eager")
    assert largest_error(export(tmp_path, quantized, parallel={"tensor": 2}), model) < 1e-4
