"""Two devices beside the ceiling of two cores: what two independent servers reach at the same time."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from .measuring import Figure, blas_flops, in_turns, memory_bandwidth
from .rows import PROMPT_TOKENS, Row, decode, prefill
from .serving import CLIENTS, Server, clients_speed, fresh_token, started
from .speed import NEW_TOKENS
from .workbench import SHARDC, Export, Speed, Workbench

ROWS, CONTEXT = 8, 512


def _export(bench: Workbench, size: str, batch: int = ROWS, **settings: object) -> Export:
    weights = bench.sizes[size]
    if not (weights / "tokenizer.json").exists():
        shutil.copy(bench.smollm2 / "tokenizer.json", weights)
    settings = {"dtype": "bfloat16", "prompt_tokens": PROMPT_TOKENS, **settings}
    export = bench.export(weights, settings=settings, batch=batch, context=CONTEXT)
    export.again()
    return export


def _serving(stack: ExitStack, bench: Workbench, export: Export, *options: object) -> Server:
    command = (*export.launcher, SHARDC, "serve", export.folder / "bundle", *options)
    return stack.enter_context(started(bench, *command))


def _independent(stack: ExitStack, bench: Workbench, export: Export) -> list[Server]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    return [_serving(stack, bench, replace(export, launcher=("taskset", "--cpu-list", it))) for it in cores]


def _together(servers: Sequence[Server], rate: Callable[[Server], float]) -> float:
    with ThreadPoolExecutor(len(servers)) as pool:
        return sum(pool.map(rate, servers))


def _speed(servers: Sequence[Server], prompt: list[int], new_tokens: int, rows: int) -> Speed:
    """The prompts are asked twice. The second time they are cached, so that request only decodes."""
    prompts = {server: [[fresh_token(), *prompt] for _ in range(rows)] for server in servers}

    def rate(tokens: int, counted: int, server: Server) -> float:
        began = time.perf_counter()
        list(server.events({"prompt": prompts[server], "max_tokens": tokens, "ignore_eos": True}))
        return rows * counted / (time.perf_counter() - began)

    prefilling = _together(servers, partial(rate, 1, len(prompt) + 1))
    return Speed(prefilling, _together(servers, partial(rate, new_tokens, new_tokens)), [])


def _rows(what: str, ours: list[Speed], ceiling: list[Speed], at_least: float) -> Iterator[Row]:
    for name, rate in (("prefill", prefill), ("decode", decode)):
        yield Row(f"{what}: {name}, against the ceiling", rate(ours), rate(ceiling), at_least=at_least)


def ranks(bench: Workbench) -> Iterator[Row]:
    for what, rate, unit in (("BLAS", blas_flops, "GFLOP/s"), ("reading memory", memory_bandwidth, "GB/s")):
        runs = in_turns(bench.repeats, partial(rate, 2), partial(rate, 1))
        yield Row(f"{what} on 2 cores, against 1", *(Figure([it / 1e9 for it in own], unit) for own in runs))
    for size, at_least in (("135M", 0.75), ("1B", 0.9)):
        speed = partial(_speed, prompt=bench.prompt(PROMPT_TOKENS), new_tokens=NEW_TOKENS[size], rows=1)
        with ExitStack() as stack:
            two = [_serving(stack, bench, _export(bench, size, parallel={"tensor": 2}))]
            apart = _independent(stack, bench, _export(bench, size))
            runs = in_turns(bench.repeats, partial(speed, two), partial(speed, apart))
        yield from _rows(f"{size} on 2 ranks", *runs, at_least)


def mpi(bench: Workbench) -> Iterator[Row]:
    """No client reaches into the namespaces, so `shardc bench` measures there."""
    launcher = (Path(__file__).parents[1] / "mpi-namespaces",)
    two = replace(_export(bench, "1B", batch=1, parallel={"tensor": 2}), launcher=launcher)

    def across() -> Speed:
        measured = json.loads(two.bench().stdout)["measured"]
        return Speed(
            PROMPT_TOKENS / measured["first_token_seconds"], measured["decode_tokens_per_second"], []
        )

    with ExitStack() as stack:
        apart = _independent(stack, bench, _export(bench, "1B"))
        ceiling = partial(_speed, apart, bench.prompt(PROMPT_TOKENS), NEW_TOKENS["1B"], 1)
        runs = in_turns(bench.repeats, across, ceiling)
    yield from _rows("1B on 2 ranks in two network namespaces, under MPI", *runs, 0.8)


def pipeline(bench: Workbench) -> Iterator[Row]:
    speed = partial(_speed, prompt=bench.prompt(PROMPT_TOKENS), new_tokens=NEW_TOKENS["1B"])
    with ExitStack() as stack:
        export = _export(bench, "1B", parallel={"pipeline": 2})
        stages = [_serving(stack, bench, export, "--device", "local-sync")]
        apart = _independent(stack, bench, _export(bench, "1B"))
        runs = in_turns(
            bench.repeats, partial(speed, stages, rows=ROWS), partial(speed, apart, rows=ROWS // 2)
        )
    yield from _rows(f"1B, {ROWS} rows on 2 stages with a core each", *runs, 0.8)


def replicas(bench: Workbench) -> Iterator[Row]:
    speed = partial(clients_speed, prompt=bench.prompt(PROMPT_TOKENS - 1))
    with ExitStack() as stack:
        both = _serving(stack, bench, _export(bench, "135M", CLIENTS, replicas=2))
        apart = _independent(stack, bench, _export(bench, "135M", CLIENTS))
        ceiling = partial(_together, apart, partial(speed, clients=CLIENTS // 2))
        runs = in_turns(bench.repeats, partial(speed, both), ceiling)
    what = f"135M: {CLIENTS} clients on 2 replicas, against the ceiling"
    yield Row(what, *(Figure(it, "tokens/s") for it in runs), at_least=0.9)


COMPARISONS = {it.__name__: it for it in (ranks, mpi, pipeline, replicas)}
