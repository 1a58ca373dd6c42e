"""Runs in an environment with gguf.

to_gguf.py CHECKPOINT GGUF BF16|Q4_0
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file


def convert(checkpoint: str, destination: str, kind: str) -> None:
    """The same matrices in a GGUF file: the layers' as `kind`, and the embedding in bfloat16."""
    config = json.loads(Path(checkpoint, "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(destination, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    add_vocabulary(writer, Path(checkpoint), config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, tensor in load_file(Path(checkpoint, "model.safetensors")).items():
        name = names.get_name(key, try_suffixes=(".weight",))
        if count := heads.get(key.split(".")[-2]):
            # llama.cpp rotates neighbouring features, where transformers pairs the halves of a head.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.astype(np.float32))
        elif kind == "Q4_0" and ".layers." in key:
            type = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(name, gguf.quantize(tensor.astype(np.float32), type), raw_dtype=type)
        else:
            stored = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, size: int) -> None:
    """Only a server needs one, to turn tokens into text."""
    if not (checkpoint / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    words = {id: word for word, id in tokenizer["model"]["vocab"].items()}
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([words[id] for id in range(size)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(size)]
    )
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


if __name__ == "__main__":
    convert(*sys.argv[1:])
