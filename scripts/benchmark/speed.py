"""The speed of both sizes in both formats, beside llama.cpp."""

from collections.abc import Iterator
from functools import partial

from . import peers
from .measuring import Figure, in_turns, memory_bandwidth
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


COMPARISONS = {it.__name__.replace("_", "-"): it for it in (llama_cpp, long_context)}
