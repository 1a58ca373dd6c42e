"""The speed of both sizes in both formats: beside llama.cpp, and on two devices beside one."""

from collections.abc import Iterator
from functools import partial

from . import peers
from .measuring import Figure, blas_flops, in_turns, memory_bandwidth
from .rows import PROMPT_TOKENS, Row, decode, prefill
from .workbench import Export, Model, Workbench

NEW_TOKENS = {"135M": 96, "1B": 24}
LONG_CONTEXT, ROWS = 4096, 8


def export_of(bench: Workbench, model: Model, **layout: int) -> Export:
    return bench.export(
        model.checkpoint, settings={"dtype": "bfloat16"}, batch=ROWS, context=LONG_CONTEXT + 128, **layout
    )


def llama_cpp(bench: Workbench) -> Iterator[Row]:
    for model in bench.models:
        gguf, new = peers.as_gguf(model.source, bench.new_folder(), model.gguf_kind), NEW_TOKENS[model.size]
        ours, theirs, bandwidths = in_turns(
            bench.repeats,
            partial(export_of(bench, model).generate, bench.prompt(PROMPT_TOKENS), new),
            partial(peers.llama_speed, gguf, PROMPT_TOKENS, new),
            memory_bandwidth,
        )
        gguf.unlink()
        yield Row(f"{model.name}: prefill, against llama.cpp", prefill(ours), prefill(theirs), at_least=1.2)
        yield Row(f"{model.name}: decode, against llama.cpp", decode(ours), decode(theirs), at_least=0.95)
        size = (model.checkpoint / "model.safetensors").stat().st_size
        limit = Figure([it / size for it in bandwidths], "tokens/s")
        yield Row(
            f"{model.name}: decode, against reading the weights at {limit.median * size / 1e9:.0f} GB/s",
            decode(ours),
            limit,
        )


def long_context(bench: Workbench) -> Iterator[Row]:
    """Once each, since filling the context takes minutes."""
    for model in bench.models:
        gguf, new = peers.as_gguf(model.source, bench.new_folder(), model.gguf_kind), NEW_TOKENS[model.size]
        theirs = peers.llama_speed(gguf, 0, new, LONG_CONTEXT)
        ours = export_of(bench, model).generate(bench.prompt(LONG_CONTEXT), new)
        gguf.unlink()
        what = f"{model.name}: decode after {LONG_CONTEXT:,} tokens, against llama.cpp"
        yield Row(what, decode([ours]), decode([theirs]), at_least=0.9)


def ranks(bench: Workbench) -> Iterator[Row]:
    for what, rate, unit in (("BLAS", blas_flops, "GFLOP/s"), ("reading memory", memory_bandwidth, "GB/s")):
        runs = in_turns(bench.repeats, partial(rate, 2), partial(rate, 1))
        yield Row(f"{what} on 2 cores, against 1", *(Figure([it / 1e9 for it in own], unit) for own in runs))
    for model in bench.models:
        exports = export_of(bench, model, tensor=2).with_a_core_each(2), export_of(bench, model).on_one_core()
        runs = (partial(it.generate, bench.prompt(PROMPT_TOKENS), NEW_TOKENS[model.size]) for it in exports)
        two, one = in_turns(bench.repeats, *runs)
        for name, rate in (("prefill", prefill), ("decode", decode)):
            what = f"{model.name}: {name} on 2 torchrun ranks, against 1 core"
            yield Row(what, rate(two), rate(one), at_least=1.5 if model.size == "135M" else 1.7)


def pipeline(bench: Workbench) -> Iterator[Row]:
    for model in bench.models:
        stages = export_of(bench, model, pipeline=2)
        exports = stages.with_a_core_each(2), stages, export_of(bench, model).on_one_core()
        runs = (
            partial(it.generate, bench.prompt(PROMPT_TOKENS), NEW_TOKENS[model.size], ROWS) for it in exports
        )
        bound, sharing, one = in_turns(bench.repeats, *runs)
        for name, rate in (("prefill", prefill), ("decode", decode)):
            what = f"{model.name}: {name} of {ROWS} rows on 2 stages"
            yield Row(f"{what} with a core each, against 1 core", rate(bound), rate(one), at_least=1.6)
            yield Row(f"{what} that share 2 cores, against 1 core", rate(sharing), rate(one))


COMPARISONS = {it.__name__.replace("_", "-"): it for it in (llama_cpp, long_context, ranks, pipeline)}
