"""`shardc bench`: a real bundle's speed, for the very work that its plan estimated."""

import statistics
from dataclasses import dataclass

import numpy as np

from sharding.ir.estimate import Estimate
from sharding.ir.paging import PAGE_SIZE, estimated_load
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import random_input
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.replicas import Replicas
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.sampling import Sampler, Sampling
from sharding.runtime.engine.timing import token_times
from sharding.runtime.hosting import Host, Setup, host_job

NEW_TOKENS, REPEATS = 16, 3


@dataclass(frozen=True)
class Measured:
    first_token_seconds: float
    decode_tokens_per_second: float
    batch_tokens_per_second: float
    prompt_tokens: int
    batch_rows: int
    drafted_tokens: int
    accepted_tokens: int


def measure(setup: Setup) -> tuple[Measured, Estimate | None] | None:
    """None in torchrun's followers."""
    manifest = setup.bundle.manifest
    whole = Capacity.of(manifest)
    asked = (manifest.config or {}).get("prompt_tokens")
    prompt, each = estimated_load(whole.context, whole.batch, whole.pages * PAGE_SIZE, asked)
    rows = each * manifest.replicas
    new = max(2, min(NEW_TOKENS, whole.longest - prompt))
    capacity, random = whole.just_for([prompt + new] * each), np.random.default_rng(0)
    translates = whole.encoder is not None and whole.encoder.leaves_state

    def generate(engine: Engine | Replicas, count: int) -> tuple[float, float]:
        """The seconds until every row has a token, and the tokens a second from then on."""
        for tokens in random.integers(whole.vocabulary, size=(count, prompt)).tolist():
            source = random_input(manifest.model, prompt, random) if translates else None
            opening = tokens[:1] if translates else tokens
            engine.add(Request(opening, new, Sampler(Sampling(), opening), source=source))
        times = token_times(engine)
        prefilled = max(own[0] for own in times)
        later = [moment for own in times for moment in own if moment > prefilled]
        return prefilled, len(later) / (max(later) - prefilled)

    def job(host: Host) -> tuple[Measured, Estimate | None]:
        with host.engine(capacity, prompts_first=True) as engine, setup.progress() as report:
            report("measuring one row")
            first, one = map(
                statistics.median, zip(*(generate(engine, 1) for _ in range(REPEATS)), strict=True)
            )
            report(f"measuring {rows} rows")
            many = generate(engine, rows)[1] if rows > 1 else one
        drafts = engine.totals.drafted_tokens, engine.totals.accepted_tokens
        return Measured(first, one, many, prompt, rows, *drafts), manifest.estimate

    return host_job(setup, job)
