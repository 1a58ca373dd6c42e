"""Running texts through a model that has `forward`, in batches of like length."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError
from sharding.runtime.device.hal import CPU_DRIVERS
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.inputs.forward import checked_outputs, takes_text
from sharding.runtime.inputs.text_encoder import Row, TextEncoder
from sharding.theta.layout import Array

EMBEDDINGS, LOGITS = "embeddings", "logits"
# A call reads all weights, in the time that it computes about so many tokens.
_CPU_TOKENS, _GPU_TOKENS = 32, 1024


def served_output(manifest: Manifest) -> str:
    """An embedding, or a cross-encoder's one logit."""
    shapes = {spec.name: tuple(spec.shape) for spec in manifest.model.outputs} if takes_text(manifest) else {}
    if EMBEDDINGS in shapes:
        return EMBEDDINGS
    if shapes.get(LOGITS) == ("batch", 1):
        return LOGITS
    raise InputError(
        f"this {manifest.model.family} model neither generates text nor gives `{EMBEDDINGS}` or one score",
        hint="export a sentence-transformers folder or a cross-encoder, or call it with `shardc run` or "
        "`sharding.load`",
    )


class Batches(NamedTuple):
    order: list[int]  # of the rows, shortest first to spare padding
    calls: list[Values]
    tokens: int


class Encoder:
    def __init__(
        self, manifest: Manifest, texts: TextEncoder, pipeline: Stages, warn: Callable[[str], None]
    ) -> None:
        self.failure: Exception | None = None  # of the devices
        self.texts, self.output = texts, served_output(manifest)
        self.width = int(next(spec.shape[-1] for spec in manifest.model.outputs if spec.name == self.output))
        self._manifest, self._pipeline, self._warn = manifest, pipeline, warn
        on_cpus = all(it.target.driver in CPU_DRIVERS for it in manifest.stages)
        self._spare = _CPU_TOKENS if on_cpus else _GPU_TOKENS

    def batches(self, rows: Sequence[Row]) -> Batches:
        lengths, size = [len(row.tokens) for row in rows], self._manifest.limits["batch"]
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        groups = [[rows[at] for at in it] for it in _of_like_length(order, lengths, size, self._spare)]
        return Batches(order, [self.texts.inputs(it, len(it[-1].tokens)) for it in groups], sum(lengths))

    async def results(self, batches: Batches) -> list[Array]:
        """Only enough calls are under way to fill the stages, so that other clients get their turn."""
        in_flight: deque[tuple[Values, Future[Values]]] = deque()
        vectors: list[Array] = []
        for number, inputs in enumerate(batches.calls, start=1):
            in_flight.append((inputs, self._pipeline.submit("forward", inputs)))
            while len(in_flight) > (self._pipeline.depth if number < len(batches.calls) else 0):
                vectors.extend(await self._vectors(*in_flight.popleft()))
        by_index = dict(zip(batches.order, vectors, strict=True))
        return [by_index[index] for index in range(len(vectors))]

    async def _vectors(self, inputs: Values, future: Future[Values]) -> Array:
        try:
            # Shielded, since a call that one stage has seen must reach them all.
            results = await asyncio.shield(asyncio.wrap_future(future))
        except Exception as error:
            self.failure = error
            raise
        return checked_outputs(self._manifest.model, inputs, results, self._warn)[self.output]


def _of_like_length(order: list[int], lengths: list[int], most: int, spare: int) -> Iterator[list[int]]:
    """A call ends where the next input would add more padding than another call costs."""
    batch: list[int] = []
    for at in order:
        if len(batch) == most or sum(lengths[at] - lengths[it] for it in batch) > spare:
            yield batch
            batch = []
        batch.append(at)
    yield from filter(None, [batch])
