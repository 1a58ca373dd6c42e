"""The checkpoints that are measured: SmolLM2, forms of it, and sparse files of other shapes."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import disable_progress_bars
from safetensors.numpy import load_file, save_file

from sharding import load_theta
from tests.support.sparse import LLAMA_1B, write_sparse_checkpoint, write_sparse_fp8, write_sparse_llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
INT4_GROUP = 32  # as in llama.cpp's Q4_0
_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 49152}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}
_DELTA_RULE = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
SMALL = {
    "hybrid": ("qwen3_5_text", _SMALL | _DELTA_RULE),
    "windowed": ("gemma3_text", _SMALL | {"sliding_window": 32}),
}


def smollm2(name: str = MODEL) -> Path:
    disable_progress_bars()
    files = [hf_hub_download(name, it) for it in ("config.json", "model.safetensors", *_TOKENIZER)]
    return Path(files[0]).parent


def as_sentence_transformer(name: str, folder: Path) -> Path:
    """The encoder with mean pooling."""
    from sentence_transformers import SentenceTransformer

    disable_progress_bars()
    names = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    files = [hf_hub_download(name, it) for it in names]
    SentenceTransformer(str(Path(files[0]).parent)).save(str(folder), create_model_card=False)
    return folder


def config_of(checkpoint: Path) -> dict:
    return json.loads((checkpoint / "config.json").read_text())


def with_depth(checkpoint: Path, layers: int, folder: Path) -> Path:
    return write_sparse_llama(folder, layers=layers, **config_of(checkpoint))


def llama_1b(folder: Path) -> Path:
    """Llama 3.2 1B's shape, with random weights."""
    return filled(write_sparse_llama(folder / "sparse", layers=16, **LLAMA_1B), folder)


def filled(checkpoint: Path, folder: Path) -> Path:
    """A sparse checkpoint with random weights."""
    sparse = load_theta(checkpoint)
    noise = (np.random.default_rng(0).standard_normal(2**22 + 1, np.float32) / 50).astype(ml_dtypes.bfloat16)
    tensors = {
        key: np.resize(noise, it.shape) if it.shape[1:] else np.ones(it.shape, noise.dtype)
        for key, it in sparse.items()
    }
    return _write(folder, sparse.config, tensors)


def with_experts(experts: int, folder: Path, layers: int = 8, fp8: bool = False) -> Path:
    """A Mixtral."""
    hidden, inner, vocab = 2048, 2048, 32000
    config = {
        "model_type": "mixtral",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "vocab_size": vocab,
    }
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer["mlp.gate"] = (experts, hidden)
    for name, shape in {"gate": (inner, hidden), "down": (hidden, inner), "up": (inner, hidden)}.items():
        layer |= {f"mlp.experts.{expert}.{name}_proj": shape for expert in range(experts)}
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return (write_sparse_fp8 if fp8 else write_sparse_checkpoint)(
        folder, config, {f"{name}.weight": shape for name, shape in shapes.items()}
    )


def of_type(model_type: str, folder: Path, **settings: object) -> Path:
    """A sparse checkpoint of transformers' default for a type, but for these settings."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=False, **settings)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    return write_sparse_checkpoint(folder, config.to_dict(), {name: it.shape for name, it in tensors.items()})


def random_of_type(model_type: str, folder: Path, **settings: object) -> Path:
    """Likewise, but with transformers' initial weights, in bfloat16."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def deepseek_v3(folder: Path) -> Path:
    """The published shape and keys: transformers' defaults, in FP8, with a key for each expert."""
    import torch
    import transformers

    yarn = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = transformers.DeepseekV3Config(
        max_position_embeddings=163_840, rope_scaling=yarn | {"original_max_position_embeddings": 4096}
    )
    with torch.device("meta"):
        shapes = {
            name: it.shape for name, it in transformers.DeepseekV3ForCausalLM(config).state_dict().items()
        }
    for name in [it for it in shapes if it.endswith("experts.down_proj")]:
        path, (count, hidden, inner) = name.removesuffix(".down_proj"), shapes.pop(name)
        del shapes[f"{path}.gate_up_proj"]
        for kind, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            shapes |= {f"{path}.{expert}.{kind}_proj.weight": shape for expert in range(count)}
    return write_sparse_fp8(folder, config.to_dict(), shapes)


def for_sharktank(checkpoint: Path, folder: Path) -> Path:
    """sharktank needs the head stored and `head_dim` given."""
    config, tensors = config_of(checkpoint), load_file(checkpoint / "model.safetensors")
    config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    return _write(folder, config, tensors)


def as_int4(checkpoint: Path, folder: Path) -> Path:
    """The layers' matrices rounded to compressed-tensors' packed int4. The tied head stays as it is."""
    tensors = {}
    for key, tensor in load_file(checkpoint / "model.safetensors").items():
        if not key.endswith("_proj.weight"):
            tensors[key] = tensor
            continue
        rows = len(tensor)
        groups = tensor.astype(np.float32).reshape(rows, -1, INT4_GROUP)
        scales = (np.abs(groups).max(-1, keepdims=True) / 7).astype(ml_dtypes.bfloat16)
        nibbles = (np.rint(groups / scales.astype(np.float32)) + 8).astype(np.uint8).reshape(rows, -1)
        tensors[f"{key}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
        tensors[f"{key}_scale"] = scales.squeeze(-1)
        tensors[f"{key}_shape"] = np.array(tensor.shape)
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4_GROUP}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    for file in (checkpoint / it for it in _TOKENIZER if (checkpoint / it).exists()):
        shutil.copy(file, folder)
    return _write(folder, config_of(checkpoint) | {"quantization_config": scheme}, tensors)


def _write(folder: Path, config: dict, tensors: dict[str, np.ndarray]) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
