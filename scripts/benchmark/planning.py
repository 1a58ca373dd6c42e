"""What `plan` says of memory and speed, beside what a run takes."""

import json
from collections.abc import Iterator
from functools import partial

from scripts import write_tiny_llama
from tests.support.sparse import write_sparse_llama

from . import checkpoints
from .measuring import Figure, blas_flops, execute, in_turns, memory_bandwidth
from .rows import Row, memory, seconds
from .workbench import SHARDC, Workbench

CONTEXT, ROWS = 1024, 2
_SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 49152}
_KINDS = {
    "dense": ("llama", {"num_hidden_layers": 12, "intermediate_size": 4096}),
    "expert": ("qwen3_moe", {"num_hidden_layers": 4, "num_experts": 32, "moe_intermediate_size": 512}),
    "windowed": ("gemma3_text", {"num_hidden_layers": 12, "intermediate_size": 4096, "sliding_window": 128}),
    "hybrid": ("bamba", {"num_hidden_layers": 8, "intermediate_size": 4096, "attn_layer_indices": [2, 6]}),
}


def _bare_runtime(bench: Workbench) -> float:
    """What the interpreter and the libraries take, in MB: the peak of a run of a 2 MB model."""
    write_tiny_llama.write(tiny := bench.new_folder())
    return memory([bench.export(tiny, batch=1, context=256).run([1, 2], 250, watch_memory=True)]).median


def plan_memory(bench: Workbench) -> Iterator[Row]:
    """A run fills its cache, since pages that are never touched would not count."""
    bare = _bare_runtime(bench)
    for kind, (model_type, settings) in _KINDS.items():
        weights = checkpoints.of_type(model_type, bench.new_folder(), **_SIZES, **settings)
        export = bench.export(weights, batch=ROWS, context=CONTEXT, tokens=ROWS * CONTEXT)
        run = export.run(bench.prompt(CONTEXT - 8), 8, ROWS, watch_memory=True)
        (device,) = json.loads(export.plan().stdout)["devices"]
        planned = Figure([sum(device[f"{it}_bytes"] for it in ("weight", "cache", "activation")) / 1e6], "MB")
        yield Row(f"{kind} model: planned memory, against a run's", planned, memory([run], bare), within=0.1)


def packed_memory(bench: Workbench) -> Iterator[Row]:
    bare = _bare_runtime(bench)
    for model in (it for it in bench.models if it.gguf_kind == "Q4_0"):
        export = bench.export(model.checkpoint, settings={"dtype": "bfloat16"}, batch=1, context=256)
        run = export.run(bench.prompt(248), 8, watch_memory=True)
        size = Figure([(model.checkpoint / "model.safetensors").stat().st_size / 1e6], "MB")
        yield Row(f"{model.name}: memory of a run, against its file", memory([run], bare), size, at_most=1.3)


def plan_speed(bench: Workbench) -> Iterator[Row]:
    """A device is one core. Its figures are measured just before, with all the layout's cores at work."""
    for name, layout in (("1 device", {}), ("2 ranks", {"tensor": 2}), ("2 stages", {"pipeline": 2})):
        cores = 2 if layout else 1
        hardware = {"bandwidth": memory_bandwidth(cores) / cores, "compute": blas_flops(cores) / cores}
        export = bench.export(
            bench.sizes["1B"], **layout, settings={"hardware": hardware}, batch=4, context=512
        )
        result = json.loads((export.with_a_core_each(2) if layout else export.on_one_core()).bench().stdout)
        for what, key, unit in (
            ("first token", "first_token_seconds", "s"),
            ("decode", "decode_tokens_per_second", "tokens/s"),
            ("decode of 4 rows", "batch_tokens_per_second", "tokens/s"),
        ):
            estimate, measured = (Figure([result[it][key]], unit) for it in ("estimate", "measured"))
            yield Row(f"1B on {name}: estimated {what}, against measured", estimate, measured, within=0.3)


def init(bench: Workbench) -> Iterator[Row]:
    weights, options = write_sparse_llama(bench.new_folder(), "405B"), ("--target", "h100", "--devices", 64)
    (runs,) = in_turns(
        bench.repeats, partial(execute, SHARDC, "init", weights, *options, "--goal", "latency")
    )
    yield Row("`init --goal` of 405B on 64 devices", seconds(runs), at_most=3)
    command = (
        SHARDC,
        "init",
        checkpoints.deepseek_v3(bench.new_folder()),
        "--target",
        "h200",
        "--devices",
        64,
    )
    caches = [{"SHARDC_CACHE": str(bench.new_folder())} for _ in range(bench.repeats)]
    for what in ("a first `init` of DeepSeek V3 on 64 devices", "a second one"):
        yield Row(what, seconds([execute(*command, env=it) for it in caches]), at_most=10)


COMPARISONS = {it.__name__.replace("_", "-"): it for it in (plan_memory, packed_memory, plan_speed, init)}
