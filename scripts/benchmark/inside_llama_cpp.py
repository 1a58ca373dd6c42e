"""Runs in llama.cpp's environment.

inside_llama_cpp.py convert CHECKPOINT GGUF
inside_llama_cpp.py generate GGUF THREADS NEW_TOKENS PROMPT_TOKEN...
"""

import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file


def convert(checkpoint: str, destination: str) -> None:
    """The same bfloat16 matrices in a GGUF file. It has no vocabulary, since prompts are token ids."""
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
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, tensor in load_file(Path(checkpoint, "model.safetensors")).items():
        name = names.get_name(key, try_suffixes=(".weight",))
        if count := heads.get(key.split(".")[-2]):
            # llama.cpp rotates neighbouring features, where transformers pairs the halves of a head.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            stored = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(path: str, *numbers: str) -> None:
    """Print llama.cpp at its best: each figure with or without flash attention, whichever is faster."""
    threads, new_tokens, *prompt = map(int, numbers)
    options = {"n_ctx": len(prompt) + new_tokens, "n_threads": threads, "n_threads_batch": threads}
    plain, flash = (
        measure(llama_cpp.Llama(path, flash_attn=flash, verbose=False, **options), prompt, new_tokens)
        for flash in (False, True)
    )
    print(json.dumps(plain | {name: max(plain[name], flash[name]) for name in ("prefill", "decode")}))


def measure(model: llama_cpp.Llama, prompt: list[int], new_tokens: int) -> dict:
    def next_token(tokens: list[int]) -> int:
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    next_token(prompt[:128])  # llama.cpp maps its weights, so the first pass would count the page faults
    model.reset()
    start = time.perf_counter()
    tokens = [next_token(prompt)]
    prefilled = time.perf_counter()
    while len(tokens) < new_tokens:
        tokens.append(next_token(tokens[-1:]))
    decode = (new_tokens - 1) / (time.perf_counter() - prefilled)
    return {"prefill": len(prompt) / (prefilled - start), "decode": decode, "tokens": tokens}


if __name__ == "__main__":
    {"convert": convert, "generate": generate}[sys.argv[1]](*sys.argv[2:])
