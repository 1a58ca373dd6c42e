"""Decoding with drafts, beside the same bundle without."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from . import checkpoints
from .measuring import Figure, in_turns
from .rows import Row
from .serving import CLIENTS, CONTEXT, Server, shardc_server
from .workbench import Export, Workbench

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BFLOAT16, NGRAM, VERIFIED_DRAFTS = {"dtype": "bfloat16"}, ("--speculate", "ngram"), 4
# Each stage reads as many weights: the last one has the head, and so fewer layers.
EVEN_STAGES = {"135M": ("0-18", "19-29"), "360M": ("0-17", "18-31")}
CODE = """def count_words(path, limit=10):
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                word = word.strip(".,;:!?")
                if word:
                    counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    for word, count in ranked[:limit]:
        print(f"{word}: {count}")
    return ranked"""
REWRITING = (
    f"Rewrite this code with the default limit changed to 20. Keep all else.\n\n```python\n{CODE}\n```"
)
TOPICS = (
    "Why is the sky blue?",
    "How does a bicycle stay up?",
    "Tell a story about a mill.",
    "What is a tax?",
)


def _decode(export: Export, prompts: Sequence[str], *flags: object) -> float:
    """Over the prompts, one at a time."""
    runs = (export.run_with("--chat", "--prompt", it, "--max-new-tokens", 192, *flags) for it in prompts)
    return statistics.harmonic_mean([json.loads(it.stdout)["decode_tokens_per_second"] for it in runs])


def _beside(bench: Workbench, what: str, goal: float, *subjects: Callable[[], float]) -> Row:
    return Row(what, *(Figure(it, "tokens/s") for it in in_turns(bench.repeats, *subjects)), at_least=goal)


def _exports(bench: Workbench, *, in_stages: bool = False) -> dict[str, Export]:
    def settings(size: str) -> dict[str, object]:
        stages = [{"layers": it, "devices": [at]} for at, it in enumerate(EVEN_STAGES[size])]
        return BFLOAT16 | ({"stages": stages} if in_stages else {})

    models = {"135M": bench.smollm2, "360M": checkpoints.smollm2(LARGER)}
    return {size: bench.export(it, settings=settings(size)) for size, it in models.items()}


def ngram(bench: Workbench) -> Iterator[Row]:
    for size, export in _exports(bench).items():
        for task, prompt, goal in (("rewriting code", [REWRITING], 2), ("free chat", TOPICS[:2], 0.95)):
            plain = partial(_decode, export, prompt)
            yield _beside(bench, f"{size}: `ngram`, {task}", goal, partial(plain, *NGRAM), plain)


def ngram_clients(bench: Workbench) -> Iterator[Row]:
    def speed(server: Server) -> float:
        def ask(number: int) -> int:
            body = {"messages": [{"role": "user", "content": TOPICS[number % len(TOPICS)]}], "seed": number}
            with server.ask("/v1/chat/completions", body | {"max_tokens": 96, "temperature": 0.7}) as answer:
                return int(json.load(answer)["usage"]["completion_tokens"])

        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            return sum(clients.map(ask, range(CLIENTS))) / (time.perf_counter() - began)

    export = bench.export(settings=BFLOAT16, batch=CLIENTS, context=CONTEXT)
    with shardc_server(bench, *NGRAM, export=export) as drafted, shardc_server(bench, export=export) as plain:
        what = f"135M: `ngram`, {CLIENTS} clients of free chat"
        yield _beside(bench, what, 0.95, partial(speed, drafted), partial(speed, plain))


def draft_bundle(bench: Workbench) -> Iterator[Row]:
    draft = bench.export(checkpoints.as_int4(bench.smollm2, bench.new_folder()), settings=BFLOAT16)
    draft.again()
    plain = partial(_decode, _exports(bench)["360M"], TOPICS[:2])
    drafted = partial(plain, "--speculate", draft.folder / "bundle")
    yield _beside(bench, "360M: a 4-bit 135M drafts, free chat", 1.1, drafted, plain)


def drafts_in_stages(bench: Workbench) -> Iterator[Row]:
    in_stages = _exports(bench, in_stages=True)
    for size, one in _exports(bench).items():
        two = in_stages[size]
        subjects = (
            partial(_decode, it, [REWRITING], *NGRAM) for it in (two.with_a_core_each(2), one.on_one_core())
        )
        yield _beside(
            bench, f"{size}: rewriting on 2 stages with a core each, against 1 core", 1.3, *subjects
        )


def verifying(bench: Workbench) -> Iterator[Row]:
    for model, goal in zip(bench.models[2:], (1.35, 1.7), strict=True):
        with bench.export(model.checkpoint, settings=BFLOAT16).stepping() as step:
            times = in_turns(5 * bench.repeats, partial(step, 1 + VERIFIED_DRAFTS), partial(step, 1))
        what = f"{model.name}: a step that checks {VERIFIED_DRAFTS} drafts, against a plain one"
        yield Row(what, *(Figure(it, "ms") for it in times), at_most=goal)


def mtp(bench: Workbench) -> Iterator[Row]:
    """transformers' figure is that of its own layer, over the same answers with one draft a step."""
    import transformers

    from tests.support.prediction import predicted_logits, prediction_layer_of

    from . import toy_predictor

    weights = toy_predictor.train(bench.new_folder())
    prompts = toy_predictor.letters()[:400_000].view(16, -1)[:, 1000:1016].tolist()
    rows = (f"--tokens={','.join(map(str, it))}" for it in prompts)
    export = bench.export(weights, settings={"draft": "mtp"}, context=64)
    result = json.loads(
        export.run_with(*rows, "--max-new-tokens=48", "--ignore-eos", "--draft-tokens=1").stdout
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(weights)
    layer, hits = prediction_layer_of(model), []
    for prompt, answer in zip(prompts, result["tokens"], strict=True):
        tokens, at = prompt + answer, len(prompt) + 1
        guesses = predicted_logits(model, layer, tokens).argmax(-1).tolist()
        while at < len(tokens) - 1:
            hits.append(guesses[at - 2] == tokens[at])
            at += 1 + hits[-1]
    shares = result["accepted_tokens"] / result["drafted_tokens"], sum(hits) / len(hits)
    what = "a toy's prediction layer: accepted drafts, against transformers'"
    yield Row(what, *(Figure([100 * it], "%") for it in shares), within=0.02)


COMPARISONS = {
    it.__name__.replace("_", "-"): it
    for it in (ngram, ngram_clients, draft_bundle, drafts_in_stages, verifying, mtp)
}
