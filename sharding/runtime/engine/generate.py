"""Generating tokens with a decoder."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Manifest, Model
from sharding.errors import InputError
from sharding.frontends.fit import weights_unless_packed
from sharding.ir.paging import Room
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.batching import Call, Row, next_calls
from sharding.runtime.engine.not_numbers import not_numbers
from sharding.runtime.engine.pipeline import Launch, Pipeline, load_pipeline
from sharding.runtime.engine.sampling import Chooser, Sampling
from sharding.theta.layout import Array

DEFAULT_NEW_TOKENS = 64
NO_TOKEN = -1


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Sequence[int]]
    max_new_tokens: int | None = None  # by default `DEFAULT_NEW_TOKENS`, or as many as fit
    stop: Collection[int] = ()  # a row ends after one of these tokens
    sampling: Sampling = field(default_factory=Sampling)
    keep_logits: bool = False


@dataclass(frozen=True)
class Generation:
    tokens: list[list[int]]  # the new ones
    logits: Array | None  # [batch, new, vocab]; zero after a row's end
    prefill_seconds: float  # until every row had its first token
    decode_tokens_per_second: float  # from then on, over all rows

    def padded_tokens(self) -> Array:
        width = max(map(len, self.tokens))
        return np.array([row + [NO_TOKEN] * (width - len(row)) for row in self.tokens], np.int64)


def generate(
    bundle: Bundle,
    request: Request,
    launch: Launch | None = None,
    on_token: Callable[[int, int], None] = lambda row, token: None,
) -> Generation:
    """Check the request, load the model and run it. By default that is in this process."""
    model = bundle.manifest.model
    budget = _check(bundle.manifest, request)
    assert model.page_size
    sizes = (-(-(len(prompt) + budget) // model.page_size) for prompt in request.prompts)
    pages = [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
    rows = [Row(i, list(prompt), len(prompt), pages[i]) for i, prompt in enumerate(request.prompts)]
    choosers = [Chooser(request.sampling, row.tokens, row.index, request.stop) for row in rows]
    kept: list[list[Array]] = [[] for _ in rows]
    times: list[float] = []
    prefilled = 0.0

    def is_done(row: Row) -> bool:
        return len(row.tokens) - row.prompt_length == budget or row.tokens[-1] in request.stop

    launch = launch or partial(load_pipeline, bundle, weights_unless_packed(bundle, None), {})
    with launch(Room(pages[-1].stop, len(rows))) as pipeline:
        began = time.perf_counter()
        plan = partial(next_calls, page_size=model.page_size, refill_at=model.refill_at)
        for row, logits in _serve(pipeline, rows, plan, is_done):
            _check_finite(logits, row, model)
            row.tokens.append(choosers[row.index](logits))
            if request.keep_logits:
                kept[row.index].append(logits)
            times.append(time.perf_counter() - began)
            if len(row.tokens) == row.prompt_length + 1:
                prefilled = times[-1]
            on_token(row.index, row.tokens[-1])

    decoded = sum(moment > prefilled for moment in times)
    speed = decoded / (times[-1] - prefilled) if decoded else 0.0
    tokens = [row.new_tokens for row in rows]
    return Generation(tokens, _stack(kept) if request.keep_logits else None, prefilled, speed)


def _serve(
    pipeline: Pipeline,
    rows: Sequence[Row],
    plan: Callable[[Sequence[Row]], Iterator[Call]],
    is_done: Callable[[Row], bool],
) -> Iterator[tuple[Row, Array]]:
    """Yield each row's logits as they come; the caller appends a token to the row before asking for more.

    The rows go round in as many micro-batches as the pipeline is deep, so that no stage is idle.
    """
    waiting: deque[tuple[Call, Sequence[Row]]] = deque()
    flying: deque[tuple[Future[Values], Call, Sequence[Row]]] = deque()

    def enqueue(batch: Sequence[Row]) -> None:
        calls = list(plan(batch))
        waiting.extend((call, batch if call is calls[-1] else ()) for call in calls)

    for first in range(min(pipeline.depth, len(rows))):
        enqueue(rows[first :: pipeline.depth])
    while waiting or flying:
        while waiting and len(flying) < pipeline.depth:
            call, completes = waiting.popleft()
            flying.append((pipeline.submit(call.function, call.inputs), call, completes))
        future, call, completes = flying.popleft()
        logits = future.result()["logits"]
        for place, row in call.ends.items():
            yield row, logits[place]
        enqueue([row for row in completes if not is_done(row)])


def check_decoder(manifest: Manifest) -> None:
    if manifest.model.kind != "decoder":
        raise InputError(
            f"this {manifest.model.family} model has `forward` and generates no tokens",
            hint="run it with --inputs FILE --outputs FILE; a text model also takes --prompt TEXT as input",
        )


def _check(manifest: Manifest, request: Request) -> int:
    """Refuse what would take the modules out of bounds. The result is how many tokens a row may gain."""
    check_decoder(manifest)
    batch, context = manifest.limits["batch"], manifest.limits["context"]
    vocabulary = next(spec.below for spec in manifest.model.inputs if spec.name == "tokens")
    assert vocabulary
    if not 1 <= len(request.prompts) <= batch:
        raise InputError(
            f"there are {len(request.prompts)} prompts, but the bundle's `limits.batch` is {batch}",
            hint=f"give 1 to {batch} at a time, or export with a larger limit",
        )
    if request.max_new_tokens is not None and request.max_new_tokens < 1:
        raise InputError(f"--max-new-tokens must be at least 1, not {request.max_new_tokens}")
    wanted = request.max_new_tokens or 1
    for number, prompt in enumerate(request.prompts, start=1):
        if not len(prompt):
            raise InputError(f"prompt {number} has no tokens", hint="a model needs one to continue from")
        if (outside := next((token for token in prompt if not 0 <= token < vocabulary), None)) is not None:
            raise InputError(
                f"token {outside} of prompt {number} is outside the vocabulary of {vocabulary} tokens",
                hint=f"ids go from 0 to {vocabulary - 1}",
            )
        if len(prompt) + wanted > context:
            room = context - len(prompt)
            way_out = f"ask for at most {room} new tokens" if room > 0 else "shorten the prompt"
            raise InputError(
                f"prompt {number} has {len(prompt)} tokens, and with {wanted} new that is past "
                f"the bundle's `limits.context` of {context}",
                hint=f"{way_out}, or export with a larger limit",
            )
    return request.max_new_tokens or min(DEFAULT_NEW_TOKENS, context - max(map(len, request.prompts)))


def _check_finite(logits: Array, row: Row, model: Model) -> None:
    if not np.isfinite(logits.max()):
        where = f"of prompt {row.index + 1} at position {len(row.tokens) - 1}"
        raise not_numbers(f"the logits {where} are not finite", model)


def _stack(kept: Sequence[list[Array]]) -> Array:
    logits = np.zeros((len(kept), max(map(len, kept)), len(kept[0][0])), np.float32)
    for row, steps in zip(logits, kept, strict=True):
        np.stack(steps, out=row[: len(steps)])
    return logits
