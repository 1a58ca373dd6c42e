"""Prefill and decode of one row, by shardc and by eager torch, and the card's bandwidth."""

import json
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from scripts.gpu_check import PROMPT
from scripts.gpu_check.numbers import step
from sharding.bundle import open_bundle
from sharding.ir.paging import PoolSizes, pages_for
from sharding.runtime.engine.pipeline import load_pipeline
from sharding.theta import load_theta

STEPS = 32
CHUNKS = (256, PROMPT)  # as `run` cuts a prompt, and whole
PEER = "cuda" if torch.cuda.is_available() else "cpu"  # torch calls ROCm `cuda` too


def seconds(work: Callable[[], object]) -> float:
    """The median of three, after one to warm up."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        if PEER == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def fill_with_noise(folder: Path) -> int:
    """A card multiplies zeros faster than real weights. It gives the bytes that it wrote."""
    noise = np.random.default_rng(0).normal(0, 0.02, 2**23).astype(ml_dtypes.bfloat16).tobytes()
    written = 0
    for path in folder.glob("*.safetensors"):
        header = json.loads(path.read_bytes()[8:])
        size = max(entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__")
        with open(path, "ab") as file:
            written += sum(file.write(noise[: size - at]) for at in range(0, size, len(noise)))
    return written


def time_shardc(bundle: Path, weights: Path) -> tuple[list[float], float]:
    tokens, table = np.arange(2 * PROMPT)[None] % 100, np.arange(pages_for(2 * PROMPT))[None]
    with load_pipeline(open_bundle(bundle), load_theta(weights), {}, PoolSizes(table.size, 1)) as pipeline:

        def run(starts: range) -> float:
            count = np.array([starts.step])
            return seconds(lambda: [step(pipeline, tokens, np.array([it]), table, count) for it in starts])

        return [run(range(0, PROMPT, it)) for it in CHUNKS], run(range(PROMPT, PROMPT + STEPS)) / STEPS


@torch.inference_mode()
def time_torch(config: dict) -> tuple[float, float]:
    """The same layers, with torch's own products, norm and attention."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    width, kv_heads = hidden // heads, config["num_key_value_heads"]

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=PEER).mul_(0.02)

    shapes = [(hidden, hidden), (kv_heads * width, hidden), (kv_heads * width, hidden), (hidden, hidden)]
    shapes += [(inner, hidden), (inner, hidden), (hidden, inner), (2, kv_heads, PROMPT + STEPS, width)]
    layers = [[noise(*shape) for shape in shapes] for _ in range(config["num_hidden_layers"])]
    head, gain, turns = noise(config["vocab_size"], hidden), noise(hidden), noise(2, PROMPT + STEPS, width)

    def forward(start: int, stop: int) -> torch.Tensor:
        x, (cos, sin) = head[torch.arange(start, stop, device=PEER) % 100], turns[:, start:stop]
        for *attending, out, gate, up, down, cache in layers:
            normed = functional.rms_norm(x, [hidden], gain)
            q, k, v = ((normed @ it.T).unflatten(-1, (-1, width)).transpose(0, 1) for it in attending)
            q, k = (it * cos + it.roll(width // 2, -1) * sin for it in (q, k))
            cache[0, :, start:stop], cache[1, :, start:stop] = k, v
            keys, values = cache[:, None, :, :stop]
            mixed = functional.scaled_dot_product_attention(
                q[None], keys, values, is_causal=not start, enable_gqa=True
            )
            x = x + mixed[0].transpose(0, 1).flatten(1) @ out.T
            normed = functional.rms_norm(x, [hidden], gain)
            x = x + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
        return (functional.rms_norm(x[-1], [hidden], gain) @ head.T).float().cpu()

    decode = seconds(lambda: [forward(at, at + 1) for at in range(PROMPT, PROMPT + STEPS)])
    return seconds(lambda: forward(0, PROMPT)), decode / STEPS


def bandwidth() -> float:
    """Bytes read and written in a second, by a large copy."""
    source, target = torch.ones(2, 2**30, dtype=torch.uint8, device=PEER)
    return 2 * 8 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(8)])


def measure(prepared: Path, weights: Path) -> None:
    shutil.copytree(prepared / "weights", weights)
    config = json.loads((weights / "config.json").read_text())
    hidden, per_head = config["hidden_size"], config["hidden_size"] // config["num_attention_heads"]
    cache = 2 * config["num_hidden_layers"] * PROMPT * config["num_key_value_heads"] * per_head
    read = fill_with_noise(weights) + 2 * (cache - config["vocab_size"] * hidden)  # of the embedding, one row
    prefills, decode = time_shardc(prepared / "bundle", weights)
    peer_prefill, peer_decode = time_torch(config)
    peak, name = bandwidth(), torch.cuda.get_device_name() if PEER == "cuda" else "the CPU"
    print(f"\ntorch {torch.__version__} ran on {name}, and copies {peak / 1e9:.0f} GB/s there.\n")
    print("| | tokens/s | torch | ratio | aim |\n|---|---|---|---|---|")
    for chunk, taken in zip(CHUNKS, prefills, strict=True):
        rates = f"{PROMPT / taken:.0f} | {PROMPT / peer_prefill:.0f} | {peer_prefill / taken:.2f}"
        print(f"| prefill of {PROMPT} tokens, {chunk} at a time | {rates} | 0.8 |")
    print(f"| decode after them | {1 / decode:.1f} | {1 / peer_decode:.1f} | {peer_decode / decode:.2f} | |")
    print(f"| decode as a share of the bandwidth | | | {read / decode / peak:.2f} | 0.7 |")
