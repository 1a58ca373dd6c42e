"""The largest open models: their exports at full size, and what sparse attention saves."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PAGE_SIZE, PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline
from tests.support.sparse import write_sparse_default

from . import checkpoints
from .measuring import Figure, MeasurementError, in_turns
from .rows import Row, memory, seconds
from .workbench import Export, Workbench

CONTEXT, BUDGET, CHUNK, STEPS = 32_768, 2048, 128, 20
# DeepSeek V3.2's attention with a quarter of its heads.
_LATENT = {"hidden_size": 1024, "intermediate_size": 4096, "q_lora_rank": 512, "vocab_size": 4096}
_LATENT |= {"num_attention_heads": 32, "num_key_value_heads": 32, "num_hidden_layers": 2}
_LATENT |= {"first_k_dense_replace": 2, "max_position_embeddings": 2 * CONTEXT}


def largest(bench: Workbench) -> Iterator[Row]:
    """Once each. The export starts with an empty cache, so it traces the model again."""
    from tests.support.tiny_models import LARGEST

    for model_type in LARGEST:
        weights = write_sparse_default(bench.new_folder(), model_type)
        export = bench.export(weights, 4, 8, {"target": "h200", "dtype": "bfloat16"})
        plan, cold = export.plan(), export.cold()
        if gathers := [it for it in json.loads(cold.stdout)["warnings"] if "gather" in it]:
            raise MeasurementError(f"{model_type}: {gathers[0]}")
        held = sum(device["weight_bytes"] for device in json.loads(plan.stdout)["devices"])
        stored = sum(file.stat().st_size for file in weights.glob("*.safetensors"))
        yield Row(f"{model_type}: first plan on 4x8", seconds([plan]), at_most=30)
        yield Row(f"{model_type}: export", seconds([cold]), at_most=180)
        yield Row(f"{model_type}: its peak memory", memory([cold]), at_most=2000)
        sizes = (Figure([it / 1e9], "GB") for it in (held, stored))
        yield Row(f"{model_type}: weights on all devices, against stored", *sizes, at_most=1.15)


def sparse_attention(bench: Workbench) -> Iterator[Row]:
    indexer = {"index_n_heads": 16, "index_topk": BUDGET}
    models = (
        checkpoints.random_of_type("deepseek_v32", bench.new_folder(), **_LATENT, **indexer),
        checkpoints.random_of_type("deepseek_v3", bench.new_folder(), **_LATENT),
    )
    with ExitStack() as stack:
        decoders = [_decoder(stack, bench.export(it, batch=1, context=2 * CONTEXT)) for it in models]
        speeds = (Figure(it, "tokens/s") for it in in_turns(bench.repeats, *decoders))
    what = f"decode after {CONTEXT:,} tokens with a budget of {BUDGET:,}, against dense attention"
    yield Row(what, *speeds, at_least=2)


def _decoder(stack: ExitStack, export: Export) -> Callable[[], float]:
    """Unrelated chunks fill the cache, since one prompt of this length would take dense attention long."""
    from tests.support.stepping import flat_inputs

    export.again()
    bundle, pages = open_bundle(export.folder / "bundle"), np.arange(2 * CONTEXT // PAGE_SIZE)
    pipeline = stack.enter_context(
        load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes(len(pages)))
    )
    tokens = np.random.default_rng(0).integers(_LATENT["vocab_size"], size=2 * CONTEXT)

    def step(row: np.ndarray, start: int, count: int, table: np.ndarray) -> None:
        pipeline.submit("step", flat_inputs([row], [start], [count], [table], wanted=[0], kept=[])).result()

    for first in range(0, CONTEXT, CHUNK):
        step(tokens[first:], 0, CHUNK, pages[first // PAGE_SIZE :][: CHUNK // PAGE_SIZE])

    def speed() -> float:
        began = time.perf_counter()
        for position in range(CONTEXT, CONTEXT + STEPS):
            step(tokens, position, 1, pages)
        return STEPS / (time.perf_counter() - began)

    return speed


COMPARISONS = {"largest": largest, "sparse-attention": sparse_attention}
