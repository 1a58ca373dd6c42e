"""Each kind of layer beside a dense one, and encoders beside sentence-transformers."""

import json
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from sharding import load_theta

from . import checkpoints
from .measuring import CORES, Figure, in_turns
from .rows import Row
from .serving import Server, shardc_server
from .workbench import TEXT, Workbench

PROMPT_TOKENS, NEW_TOKENS, TEXTS = 2048, 64, 32
_COMMON = {"hidden_size": 2048, "vocab_size": 2048, "max_position_embeddings": 4096}


@dataclass(frozen=True)
class Shape:
    """A few of a model's layers, under a small vocabulary."""

    name: str
    model_type: str
    settings: dict[str, object]
    attention_width: int  # of all heads' keys and values, in all layers that attend
    chosen_share: float = 1  # of the experts


def _sizes(layers: int, heads: int, kv_heads: int, **others: object) -> dict[str, object]:
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return _COMMON | sizes | others


DENSE = Shape("Llama 3.2 1B", "llama", _sizes(4, 32, 8, intermediate_size=8192), 4 * 32 * 128)
SHAPES = (
    Shape(
        "Qwen3-30B-A3B",
        "qwen3_moe",
        _sizes(2, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
        2 * 32 * 256,
        8 / 128,
    ),
    Shape(
        "DeepSeek V2-Lite",
        "deepseek_v2",
        _sizes(2, 16, 16, q_lora_rank=None, first_k_dense_replace=0, moe_intermediate_size=1408)
        | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
        2 * 16 * 320,
        6 / 64,
    ),
    Shape(
        "Qwen3.5-2B",
        "qwen3_5_text",
        _sizes(4, 8, 2, head_dim=256, intermediate_size=6144, linear_num_value_heads=16),
        8 * 512,
    ),
)
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")


def layers(bench: Workbench) -> Iterator[Row]:
    def subject(shape: Shape) -> Callable[[], tuple[float, float]]:
        sparse = checkpoints.of_type(shape.model_type, bench.new_folder(), **shape.settings)
        weights = checkpoints.filled(sparse, bench.new_folder())
        active = sum(
            math.prod(it.shape) * (shape.chosen_share if ".experts." in key else 1)
            for key, it in load_theta(weights).items()
            if "embed" not in key and "lm_head" not in key
        )
        export = bench.export(weights, settings={"dtype": "bfloat16"}, batch=1, context=2 * PROMPT_TOKENS)
        prompt = random.Random(0).choices(range(_COMMON["vocab_size"]), k=PROMPT_TOKENS)

        def rates() -> tuple[float, float]:
            short = export.generate(prompt[:16], NEW_TOKENS)
            operations = 2 * active + shape.attention_width * PROMPT_TOKENS  # of a token
            return short.decode * 2 * active / 1e9, export.generate(prompt, 1).prefill * operations / 1e9

        return rates

    dense, *others = (
        list(zip(*it, strict=True)) for it in in_turns(bench.repeats, *map(subject, (DENSE, *SHAPES)))
    )
    for shape, own in zip(SHAPES, others, strict=True):
        what = f"{shape.name}'s layers, against {DENSE.name}'s"
        yield Row(f"{what}: decode", Figure(own[0], "GB/s"), Figure(dense[0], "GB/s"), at_least=0.85)
        yield Row(f"{what}: prefill", Figure(own[1], "GFLOP/s"), Figure(dense[1], "GFLOP/s"), at_least=0.75)


def embeddings(bench: Workbench) -> Iterator[Row]:
    """shardc answers over HTTP, and sentence-transformers is called in this process."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(CORES)
    chance, words = random.Random(0), (TEXT * 10).split()
    texts = [" ".join(words[: chance.randint(4, 100)]) for _ in range(TEXTS)]
    for name in ENCODERS:
        folder = checkpoints.as_sentence_transformer(name, bench.new_folder())
        for dtype in ("float32", "bfloat16"):
            peer = SentenceTransformer(str(folder), model_kwargs={"dtype": getattr(torch, dtype)})
            export = bench.export(folder, settings={"dtype": dtype}, batch=TEXTS, context=256)
            with shardc_server(bench, export=export, generates=False) as server:

                def ask(server: Server = server) -> None:
                    with server.ask(
                        "/v1/embeddings", {"input": texts, "encoding_format": "base64"}
                    ) as answer:
                        json.load(answer)

                calls = (partial(_texts_a_second, it) for it in (ask, partial(peer.encode, texts)))
                speeds = (Figure(it[1:], "texts/s") for it in in_turns(bench.repeats + 1, *calls))
            what = f"{name.partition('/')[2]} in {dtype}: {TEXTS} texts, against sentence-transformers"
            yield Row(what, *speeds, at_least=1.3)


def _texts_a_second(embed: Callable[[], object]) -> float:
    began = time.perf_counter()
    embed()
    return TEXTS / (time.perf_counter() - began)


COMPARISONS = {"layers": layers, "embeddings": embeddings}
