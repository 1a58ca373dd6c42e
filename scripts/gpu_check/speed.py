"""A whole model through the engine: prefill against torch's matmul rate, and decode against its bandwidth."""

import json
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

from scripts.gpu_check import DECODING_ROWS
from scripts.gpu_check.timing import PEER, noise, seconds
from sharding.bundle import open_bundle
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.pipeline import load_pipeline
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.sampling import Sampler, Sampling
from sharding.runtime.engine.timing import token_times
from sharding.theta import load_theta

PREFILL_AIM, DECODE_AIM = 0.7, 0.75
NEW_TOKENS = 48


def fill_with_noise(folder: Path) -> dict[str, int]:
    """A card multiplies zeros faster than real weights. It gives each weight's number of elements."""
    block, sizes = np.random.default_rng(0).normal(0, 0.02, 2**23).astype(ml_dtypes.bfloat16).tobytes(), {}
    for path in folder.glob("*.safetensors"):
        header = {key: it for key, it in json.loads(path.read_bytes()[8:]).items() if key != "__metadata__"}
        sizes |= {key: math.prod(entry["shape"]) for key, entry in header.items()}
        size = max(entry["data_offsets"][1] for entry in header.values())
        with open(path, "ab") as file:
            file.writelines(block[: size - at] for at in range(0, size, len(block)))
    return sizes


def peer_rates(config: dict, prompt: int) -> tuple[float, float]:
    """torch's operations a second in the MLP's matmul, and the bytes that a large copy reads and writes."""
    x, weight = (
        noise(prompt, config["hidden_size"]),
        noise(config["intermediate_size"], config["hidden_size"]),
    )
    operations = 8 * 2 * prompt * weight.numel() / seconds(lambda: [x @ weight.T for _ in range(8)])
    source, target = torch.ones(2, 8 * weight.nbytes, dtype=torch.uint8, device=PEER)
    return operations, 2 * 8 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(8)])


def generate(engine: Engine, prompts: np.ndarray, new: int) -> tuple[float, float]:
    """The seconds until every row has a token, and those of a step from then on."""
    for prompt in prompts.tolist():
        engine.add(Request(prompt, new, Sampler(Sampling(), prompt)))
    last = max(token_times(engine))
    return last[0], float(np.median(np.diff(last))) if new > 1 else 0


def check(folder: Path, prompt: int) -> Iterator[dict]:
    weights, bundle = Path(tempfile.gettempdir(), "weights"), open_bundle(folder / "speed/bundle")
    shutil.copytree(folder / "speed/weights", weights)
    config, sizes = json.loads((weights / "config.json").read_text()), fill_with_noise(weights)
    operations, bandwidth = peer_rates(config, prompt)
    name = torch.cuda.get_device_name() if PEER == "cuda" else "the CPU"
    yield {
        "torch": torch.__version__,
        "on": name,
        "tflops": operations / 1e12,
        "gb_per_second": bandwidth / 1e9,
    }

    in_layers, layers = (
        sum(size for key, size in sizes.items() if ".layers." in key),
        config["num_hidden_layers"],
    )
    cached = (
        2 * layers * config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    )
    random, context = np.random.default_rng(0), prompt // 4
    capacity = Capacity.of(bundle.manifest, max(DECODING_ROWS) * (context + NEW_TOKENS + 16))
    began = time.perf_counter()
    with load_pipeline(bundle, load_theta(weights), {}, capacity.pools) as pipeline:
        yield {"loading_seconds": time.perf_counter() - began}
        engine = Engine(pipeline, bundle.manifest.model, capacity, prompts_first=True)

        def fresh(rows: int, length: int) -> np.ndarray:
            return random.integers(config["vocab_size"], size=(rows, length))

        for rows in DECODING_ROWS:
            step = generate(engine, fresh(rows, context), NEW_TOKENS)[1]
            read = 2 * (in_layers + sizes["lm_head.weight"] + rows * (context + NEW_TOKENS // 2) * cached)
            share = read / step / bandwidth
            yield {
                "decoding_rows": rows,
                "tokens_per_second": rows / step,
                "of_bandwidth": share,
                "aim": DECODE_AIM,
            }
        taken = min(generate(engine, fresh(1, prompt), 1)[0] for _ in range(3))
        share = 2 * prompt * (in_layers + layers * prompt * config["hidden_size"]) / taken / operations
        yield {
            "prefill": prompt,
            "tokens_per_second": prompt / taken,
            "of_matmul_rate": share,
            "aim": PREFILL_AIM,
        }
