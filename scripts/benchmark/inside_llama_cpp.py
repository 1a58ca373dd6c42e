"""Runs in llama.cpp's environment.

inside_llama_cpp.py GGUF THREADS NEW_TOKENS PROMPT_TOKEN...
"""

import json
import sys
import time

import llama_cpp
import numpy as np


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
    generate(*sys.argv[1:])
