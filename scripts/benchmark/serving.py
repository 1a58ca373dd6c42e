"""The comparisons of `shardc serve`."""

import http.client
import json
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import psutil
from prometheus_client.parser import text_string_to_metric_families

from . import peers
from .measuring import CORES, Figure, MeasurementError, in_turns, say
from .rows import NEW_TOKENS, PROMPT_TOKENS, Row
from .workbench import SHARDC, Export, Workbench

CLIENTS, CONTEXT, PREFIX_TOKENS = 16, 2048, 1000
SOAK_REQUESTS, SOAK_CACHE_TOKENS = 2000, 320
CLEAR_MARGIN = 0.01  # between the two likeliest tokens' logprobs; float32's rounding cannot swap those
PATIENCE_SECONDS = 600

fresh_token = count(100).__next__  # a first token that no earlier prompt had, so that no cache helps


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Popen

    @contextmanager
    def ask(self, path: str, body: dict | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)) as link:
            link.request(
                "POST" if body else "GET",
                path,
                body and json.dumps(body),
                {"Content-Type": "application/json"},
            )
            with link.getresponse() as response:
                if response.status != 200:
                    raise MeasurementError(f"{path} answered {response.status}: {response.read()[:300]}")
                yield response

    def events(self, body: dict) -> Iterator[dict]:
        """A completion's chunks, or the whole as one."""
        with self.ask("/v1/completions", {"temperature": 0, **body}) as response:
            if not body.get("stream"):
                yield json.load(response)
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def timed(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """The seconds until the first token, and until the last."""
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "stream": True}
        began, times = time.perf_counter(), []
        for event in self.events(body | {"stream_options": {"include_usage": True}}):
            times.append(time.perf_counter() - began)
            usage = event.get("usage")
        if not usage or usage["completion_tokens"] != new_tokens:
            raise MeasurementError(f"asked for {new_tokens} tokens, and got {event}")
        return times[0], times[-1]

    def metrics(self) -> dict[str, float]:
        with self.ask("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def started(bench: Workbench, *command: object, generates: bool = True) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, log = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], bench.new_folder() / "log"
    with log.open("w") as file, psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT) as process:
        try:
            server = Server(port, process)
            while True:
                if process.poll() is not None:
                    raise MeasurementError(f"{words[0]} ended:\n{log.read_text()[-3000:]}")
                with suppress(OSError, MeasurementError), server.ask("/health"):
                    break
                time.sleep(0.2)
            if generates:
                server.timed(bench.prompt(PROMPT_TOKENS), 4)  # to warm up
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def shardc_server(bench: Workbench, *options: object, export: Export | None = None, generates: bool = True):
    export = export or bench.export(batch=CLIENTS, context=CONTEXT)
    export.again()
    return started(bench, SHARDC, "serve", export.folder / "bundle", *options, generates=generates)


def llama_server(bench: Workbench):
    program = peers.llama_program("llama-server")
    model = peers.as_gguf(bench.smollm2, bench.new_folder())
    sizes = ["--parallel", CLIENTS, "--ctx-size", CLIENTS * CONTEXT, "--threads", CORES]
    return started(bench, program, "--model", model, *sizes)


def clients_speed(server: Server, prompt: list[int], clients: int = CLIENTS) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        done = list(
            pool.map(lambda _: server.timed([fresh_token(), *prompt], NEW_TOKENS), range(2 * clients))
        )
    return len(done) * NEW_TOKENS / (time.perf_counter() - began)


def serve_clients(bench: Workbench) -> Iterator[Row]:
    speed = partial(clients_speed, prompt=bench.prompt(PROMPT_TOKENS - 1))
    with llama_server(bench) as theirs, shardc_server(bench) as ours:
        speeds = in_turns(bench.repeats, partial(speed, ours), partial(speed, theirs))
    what = f"{CLIENTS} clients, against llama-server with {CLIENTS} slots"
    yield Row(what, *(Figure(it, "tokens/s") for it in speeds), at_least=1.3)


def serve_one(bench: Workbench) -> Iterator[Row]:
    prompt, prefix = bench.prompt(PROMPT_TOKENS), bench.prompt(PREFIX_TOKENS - 1)
    export = bench.export(batch=CLIENTS, context=CONTEXT)
    with shardc_server(bench) as server:

        def over_http() -> float:
            first, last = server.timed(prompt, NEW_TOKENS)
            return (NEW_TOKENS - 1) / (last - first)

        def first_tokens() -> list[float]:
            shared = [fresh_token(), *prefix]
            return [1000 * server.timed([*shared, fresh_token(), *prompt[:7]], 1)[0] for _ in range(2)]

        speeds = in_turns(bench.repeats, over_http, lambda: export.generate(prompt, NEW_TOKENS).decode)
        uncached, cached = zip(*in_turns(bench.repeats, first_tokens)[0], strict=True)
    yield Row("one client over HTTP, against `run`", *(Figure(it, "tokens/s") for it in speeds), at_least=0.9)
    what = f"first token after a cached prefix of {PREFIX_TOKENS:,} tokens, against uncached"
    yield Row(what, Figure(cached, "ms"), Figure(uncached, "ms"), at_most=0.2)


def serve_soak(bench: Workbench) -> Iterator[Row]:
    for kind in ("dense", "hybrid", "windowed"):
        weights = bench.smollm2 if kind == "dense" else bench.small_model(kind)
        yield from _soak(bench, kind, bench.export(weights, batch=CLIENTS, context=CONTEXT, tokens=CONTEXT))


def _soak(bench: Workbench, kind: str, export: Export) -> Iterator[Row]:
    chance, sizes = random.Random(0), []
    with shardc_server(bench, export=export) as alone:
        known = _known_answers(bench, alone, chance)
    with shardc_server(bench, "--cache-tokens", SOAK_CACHE_TOKENS, export=export) as server:

        def is_right(job: tuple[int, tuple[dict, str]]) -> bool:
            number, (body, wanted) = job
            if number % 5 == 0:  # leaves after its first chunk
                with closing(server.events(body | {"stream": True, "max_tokens": 100})) as events:
                    text = next(events)["choices"][0]["text"]
                return text[: len(wanted)] == wanted[: len(text)]
            texts = [""] * body["n"]
            for choice in (choice for event in server.events(body) for choice in event["choices"]):
                texts[choice["index"]] += choice["text"]
            sizes.append(server.process.memory_info().rss / 1e6)
            return texts == [wanted] * body["n"]

        with ThreadPoolExecutor(2 * CLIENTS) as clients:
            right = list(clients.map(is_right, enumerate(chance.choices(known, k=SOAK_REQUESTS))))
        time.sleep(2)  # for the last client's leaving to be seen
        state = server.metrics()
    say(f"{len(known)} distinct requests; {state['shardc_cached_tokens_total']:.0f} tokens were cached")
    yield Row(
        f"{kind} model: right answers to {SOAK_REQUESTS:,} mixed requests",
        Figure([100 * sum(right) / len(right)], "%"),
        at_least=100,
    )
    yield Row("preemptions among them", Figure([state["shardc_preemptions_total"]], "times"), at_least=1)
    free = 100 * (1 - state["shardc_pages_used"] / state["shardc_pages"])
    yield Row("pages free afterwards", Figure([free], "%"), at_least=100)
    fifth = len(sizes) // 5
    late, early = Figure(sizes[-fifth:], "MB"), Figure(sizes[fifth : 2 * fifth], "MB")
    yield Row("memory during their last fifth, against their second", late, early, at_most=1.05)


def _known_answers(bench: Workbench, server: Server, chance: random.Random) -> list[tuple[dict, str]]:
    """Requests of many kinds with their answers when alone, each cut short before its first near tie."""
    text, known = bench.prompt(200), []
    kinds = [
        {},
        {},
        {"stop": "."},
        {"n": 2},
        {"logprobs": 2},
        {"logprobs": 1, "echo": True},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 1e-6},
    ]
    for _ in range(120):
        kind, start = chance.choice(kinds), chance.choice([0, 0, chance.randrange(30)])
        prompt = text[start : start + chance.randint(2, 110)]
        body = {"prompt": prompt, "max_tokens": chance.randint(4, 40)}
        (probe,) = server.events(body | {"logprobs": 2})
        tops = (sorted(it.values()) for it in probe["choices"][0]["logprobs"]["top_logprobs"])
        clear = next((at for at, it in enumerate(tops) if it[-1] - it[-2] < CLEAR_MARGIN), body["max_tokens"])
        if clear:
            body = {"n": 1, **body, **kind, "max_tokens": clear}
            (whole,) = server.events(body)
            known.append((body | {"stream": chance.random() < 0.5}, whole["choices"][0]["text"]))
    return known


COMPARISONS = {"serve-clients": serve_clients, "serve-one": serve_one, "serve-soak": serve_soak}
