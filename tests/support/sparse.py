"""Llama checkpoints of any size with real headers. The data are holes, so they take no room and read as 0."""

import json
import math
from pathlib import Path

_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4, "I64": 8}
LLAMA_1B = {  # what Llama 3.2 1B, which has 16 layers, changes of the "8B"
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
PRESETS = {
    "8B": dict(zip(_SIZES, (32, 4096, 14336, 32), strict=True)),
    "70B": dict(zip(_SIZES, (80, 8192, 28672, 64), strict=True)),
    "405B": dict(zip(_SIZES, (126, 16384, 53248, 128), strict=True)),
}
_LLAMA_3_1 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "vocab_size": 128256,
}


def write_sparse_llama(folder, preset="8B", *, layers=None, **settings):
    """Write a Llama 3.1 of a preset's shape into `folder`. `settings` override config.json."""
    config = _LLAMA_3_1 | PRESETS[preset] | settings | ({"num_hidden_layers": layers} if layers else {})
    return write_sparse_checkpoint(folder, config, _llama_shapes(config))


def write_sparse_checkpoint(folder, config, shapes, file_bytes=5 * 10**9, dtypes=None):
    """Write config.json, an index and files of bfloat16 tensors with the given shapes by key.

    `dtypes` names others for some keys.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    headers, end, total = [{}], 0, 0
    for key, shape in shapes.items():
        dtype = (dtypes or {}).get(key, "BF16")
        size = _BYTES[dtype] * math.prod(shape)
        total += size
        if end and end + size > file_bytes:
            headers.append({})
            end = 0
        headers[-1][key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    homes = {}
    for number, header in enumerate(headers, 1):
        name = f"model-{number:05}-of-{len(headers):05}.safetensors"
        homes |= dict.fromkeys(header, name)
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / name, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + max(entry["data_offsets"][1] for entry in header.values()))
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def write_sparse_default(folder, model_type):
    """transformers' default size of a type, with the keys that `save_pretrained` would give it."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(model_type)
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    config.architectures = [type(model).__name__]
    tensors = {key: it for key, it in model.state_dict().items() if key not in model.all_tied_weights_keys}
    tensors = revert_weight_conversion(model, tensors)
    dtypes = {key: "I64" for key, it in tensors.items() if not it.is_floating_point()}
    shapes = {key: tuple(it.shape) for key, it in tensors.items()}
    return write_sparse_checkpoint(folder, json.loads(config.to_json_string()), shapes, dtypes=dtypes)


def _llama_shapes(config):
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    return shapes


def write_sparse_fp8(folder, config, shapes):
    """With the layers' projections as FP8, in blocks of 128 x 128."""
    narrow = [key for key, shape in shapes.items() if "_proj" in key and len(shape) == 2]
    scales = {f"{key}_scale_inv": [-(-size // 128) for size in shapes[key]] for key in narrow}
    dtypes = dict.fromkeys(narrow, "F8_E4M3") | dict.fromkeys(scales, "F32")
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return write_sparse_checkpoint(
        folder, config | {"quantization_config": scheme}, shapes | scales, dtypes=dtypes
    )


def write_sparse_qwen3_moe(folder, layers=48, hidden=2048, heads=32, inner=768, fp8=False):
    """By default, the shape of Qwen3-30B-A3B."""
    experts = 128
    config = _LLAMA_3_1 | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "rope_scaling": None,
    }
    config |= dict(zip(_SIZES, (layers, hidden, 3 * hidden, heads), strict=True))
    config |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "norm_topk_prob": True}
    config |= {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    layer = {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,), "mlp.gate": (experts, hidden)}
    for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        layer |= {f"mlp.experts.{expert}.{name}_proj": shape for expert in range(experts)}
    shapes = {key: shape for key, shape in _llama_shapes(config).items() if ".mlp." not in key}
    shapes |= {
        f"model.layers.{at}.{name}.weight": shape for at in range(layers) for name, shape in layer.items()
    }
    return (write_sparse_fp8 if fp8 else write_sparse_checkpoint)(folder, config, shapes)


def write_sparse_gemma3(folder):
    """The shape of Gemma 3 27B's text model."""
    config = {"model_type": "gemma3_text", "max_position_embeddings": 131072, "tie_word_embeddings": True}
    config |= dict(zip(_SIZES, (62, 5376, 21504, 32), strict=True))
    config |= {"num_key_value_heads": 16, "head_dim": 128, "vocab_size": 262208, "sliding_window": 1024}
    norms = {"self_attn.q_norm": 128, "self_attn.k_norm": 128}
    norms |= {"pre_feedforward_layernorm": 5376, "post_feedforward_layernorm": 5376}
    more = {f"model.layers.{at}.{name}.weight": (size,) for at in range(62) for name, size in norms.items()}
    return write_sparse_checkpoint(folder, config, _llama_shapes(config) | more)
