"""What a flat step gives: scoring, sampling in the module, little work for the host, and snapshots."""

import json
import resource
import time
from collections.abc import Iterator
from functools import partial

from tests.gpu.machines import Machine

from . import checkpoints
from .measuring import Figure, in_turns
from .rows import Row
from .serving import CLIENTS, CONTEXT, Server, fresh_token, shardc_server
from .workbench import Export, Workbench

SCORED_TOKENS, ROWS, VOCABULARY, CHAT_TOKENS = 400, 32, 150_000, 1200
TOP_P = ("--temperature", 1, "--top-p", 0.9)


def echo(bench: Workbench) -> Iterator[Row]:
    prompt = bench.prompt(SCORED_TOKENS - 1)
    with shardc_server(bench) as server:

        def milliseconds(**asked: object) -> float:
            began = time.perf_counter()
            list(server.events({"prompt": [fresh_token(), *prompt], "max_tokens": 1, **asked}))
            return 1000 * (time.perf_counter() - began)

        times = in_turns(bench.repeats, partial(milliseconds, echo=True, logprobs=1), milliseconds)
    what = f"scoring a prompt of {SCORED_TOKENS} tokens, against its prefill"
    yield Row(what, *(Figure(it, "ms") for it in times), at_most=1.7)


def _one_layer(bench: Workbench, hidden: int, **settings: str) -> Export:
    """Its random weights make all tokens about as likely, so top-p keeps most of the vocabulary."""
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    weights = checkpoints.random_of_type(
        "llama", bench.new_folder(), num_hidden_layers=1, vocab_size=VOCABULARY, **sizes
    )
    return bench.export(weights, settings=settings, batch=ROWS, context=2048)


def _rows(steps: int, *flags: object) -> list[object]:
    return [
        *(f"--tokens={row + 1},5,6" for row in range(ROWS)),
        "--max-new-tokens",
        steps,
        "--ignore-eos",
        *flags,
    ]


def sampling(bench: Workbench) -> Iterator[Row]:
    for hidden in (64, 512):
        export = _one_layer(bench, hidden)

        def milliseconds(*flags: object, export: Export = export) -> float:
            return (
                1000
                * ROWS
                / json.loads(export.run_with(*_rows(60, *flags)).stdout)["decode_tokens_per_second"]
            )

        times = in_turns(bench.repeats, partial(milliseconds, *TOP_P), milliseconds)
        what = (
            f"a step of {ROWS} rows, {VOCABULARY:,} tokens and one layer {hidden} wide: top-p, against greedy"
        )
        yield Row(what, *(Figure(it, "ms") for it in times), at_most=1.3)


def host(bench: Workbench) -> Iterator[Row]:
    """The stand-in for CUDA's driver computes and logs nothing, so a run's CPU time is the host's."""
    export, short, long = _one_layer(bench, 512, target="h100", dtype="bfloat16"), 20, 2020
    export.again()
    machine = Machine("h100", scratch=bench.new_folder(), STAND_IN_QUIET="1")

    def seconds(steps: int) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        machine.shardc("run", export.folder / "bundle", *_rows(steps, *TOP_P)).ended_well()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    (times,) = in_turns(bench.repeats, lambda: 1000 * (seconds(long) - seconds(short)) / (long - short))
    yield Row(
        f"the host's CPU time for a step of {ROWS} such rows, on a stand-in card",
        Figure(times, "ms"),
        at_most=1.5,
    )


def second_turn(bench: Workbench) -> Iterator[Row]:
    """The second prompt parts from the first a little before its end, as where a template drops a mark."""
    question = bench.prompt(CHAT_TOKENS - 1)

    def first_tokens(server: Server) -> tuple[float, float]:
        first = [fresh_token(), *question]
        server.timed(first, 24)
        second = [*first[:-3], *question[5:65]]
        return 1000 * server.timed(second, 1)[0], 1000 * server.timed([fresh_token(), *second[1:]], 1)[0]

    for kind in ("hybrid", "windowed"):
        export = bench.export(
            bench.small_model(kind), batch=CLIENTS, context=CONTEXT, tokens=CLIENTS * CONTEXT
        )
        with shardc_server(bench, export=export) as server:
            times = zip(*in_turns(bench.repeats, partial(first_tokens, server))[0], strict=True)
        what = f"{kind} model: first token of a second turn after {CHAT_TOKENS:,} tokens, against uncached"
        yield Row(what, *(Figure(it, "ms") for it in times), at_most=0.25)


COMPARISONS = {"echo": echo, "sampling": sampling, "host": host, "second-turn": second_turn}
