"""shardc beside the faster of OpenVINO GenAI and llama.cpp, with `dtype: bfloat16`."""

from collections.abc import Iterator
from functools import partial

from sharding.targets import AMX_FEATURES, host_features

from . import peers
from .measuring import Figure, in_turns
from .rows import NEW_TOKENS, PROMPT_TOKENS, Row, decode, prefill
from .serving import CLIENTS, CONTEXT, clients_speed, fresh_token, shardc_server
from .speed import NEW_TOKENS as NEW_BY_SIZE
from .speed import export_of
from .workbench import Workbench

PROMPTS = (256, 2048)


def openvino(bench: Workbench) -> Iterator[Row]:
    lead = 1.2 if set(AMX_FEATURES) <= host_features() else 1
    for model in bench.models:
        gguf, new = peers.as_gguf(model.source, bench.new_folder(), model.gguf_kind), NEW_BY_SIZE[model.size]
        converted = peers.for_openvino(model.source, bench.smollm2, bench.new_folder(), model.gguf_kind)
        for length in PROMPTS:
            ours, *theirs = in_turns(
                bench.repeats,
                partial(export_of(bench, model).generate, bench.prompt(length), new),
                partial(peers.openvino_speed, converted, bench.prompt(length), new),
                partial(peers.llama_speed, gguf, length, new),
            )
            rows = [(f"prefill of {length:,}", prefill, lead), ("decode", decode, 0.95)]
            for what, rate, goal in rows[: 2 if length == PROMPTS[0] else 1]:
                figures = dict(zip(("OpenVINO", "llama.cpp"), map(rate, theirs), strict=True))
                peer = max(figures, key=lambda it, figures=figures: figures[it].median)
                yield Row(f"{model.name}: {what}, against {peer}", rate(ours), figures[peer], at_least=goal)
        gguf.unlink()


def openvino_clients(bench: Workbench) -> Iterator[Row]:
    converted = peers.for_openvino(bench.smollm2, bench.smollm2, bench.new_folder(), "BF16")
    prompt = bench.prompt(PROMPT_TOKENS - 1)

    def theirs() -> float:
        prompts = [[fresh_token(), *prompt] for _ in range(2 * CLIENTS)]
        return len(prompts) * NEW_TOKENS / peers.time_openvino(converted, prompts, NEW_TOKENS, CLIENTS)["all"]

    export = bench.export(settings={"dtype": "bfloat16"}, batch=CLIENTS, context=CONTEXT)
    with shardc_server(bench, export=export) as ours:
        speeds = in_turns(bench.repeats, partial(clients_speed, ours, prompt), theirs)
    what = f"{CLIENTS} clients, against OpenVINO's continuous batching"
    yield Row(what, *(Figure(it, "tokens/s") for it in speeds), at_least=1)


COMPARISONS = {"openvino": openvino, "openvino-clients": openvino_clients}
