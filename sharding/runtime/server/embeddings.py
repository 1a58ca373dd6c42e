"""/v1/embeddings, for an encoder whose bundle gives `embeddings`."""

import asyncio
import base64
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError
from sharding.runtime.device.hal import CPU_DRIVERS
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.pipeline import Pipeline
from sharding.runtime.inputs.forward import checked_outputs, takes_text
from sharding.runtime.inputs.text_encoder import TextEncoder
from sharding.runtime.server.bodies import EmbeddingBody, listed
from sharding.runtime.server.failures import Refusal
from sharding.theta.layout import Array

OUTPUT = "embeddings"
# A call reads all weights, in the time that it computes about so many tokens.
_CPU_TOKENS, _GPU_TOKENS = 32, 1024


def check_embeds(manifest: Manifest) -> None:
    if not takes_text(manifest) or all(spec.name != OUTPUT for spec in manifest.model.outputs):
        raise InputError(
            f"this {manifest.model.family} model neither generates text nor gives `{OUTPUT}` of it",
            hint="export a sentence-transformers folder, or call it with `shardc run` or `sharding.load`",
        )


class Embeddings:
    def __init__(
        self, manifest: Manifest, encoder: TextEncoder, pipeline: Pipeline, warn: Callable[[str], None]
    ) -> None:
        self.failure: Exception | None = None  # of the devices
        self._manifest, self._encoder, self._pipeline, self._warn = manifest, encoder, pipeline, warn
        on_cpus = all(it.target.driver in CPU_DRIVERS for it in manifest.stages)
        self._spare = _CPU_TOKENS if on_cpus else _GPU_TOKENS
        self.width = next(spec.shape[-1] for spec in manifest.model.outputs if spec.name == OUTPUT)

    def calls_of(self, body: EmbeddingBody) -> tuple[list[int], list[Values], int]:
        """The inputs' order, shortest first to spare padding; their calls; and how many tokens they have."""
        if body.dimensions not in (None, self.width):
            raise Refusal(f"this model's embeddings have {self.width} dimensions", "dimensions")
        rows = [
            self._encoder.encode(given, f"input {number}", body.prompt_name, body.truncate)
            for number, given in enumerate(listed(body.input, "input"), start=1)
        ]
        lengths, size = [len(row.tokens) for row in rows], self._manifest.limits["batch"]
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        batches = [[rows[at] for at in it] for it in _of_like_length(order, lengths, size, self._spare)]
        return order, [self._encoder.inputs(it, len(it[-1].tokens)) for it in batches], sum(lengths)

    async def data_of(
        self, body: EmbeddingBody, order: list[int], calls: list[Values]
    ) -> Iterator[dict[str, Any]]:
        """Only enough calls are under way to fill the stages, so that other clients get their turn."""
        in_flight: deque[tuple[Values, Future[Values]]] = deque()
        vectors: list[Array] = []
        for number, inputs in enumerate(calls, start=1):
            in_flight.append((inputs, self._pipeline.submit("forward", inputs)))
            while len(in_flight) > (self._pipeline.depth if number < len(calls) else 0):
                vectors.extend(await self._vectors(*in_flight.popleft()))
        by_index = dict(zip(order, vectors, strict=True))
        return (  # lazily, since this runs on the event loop
            {"object": "embedding", "index": index, "embedding": _encoded(by_index[index], body)}
            for index in range(len(order))
        )

    async def _vectors(self, inputs: Values, future: Future[Values]) -> Array:
        try:
            # Shielded, since a call that one stage has seen must reach them all.
            results = await asyncio.shield(asyncio.wrap_future(future))
        except Exception as error:
            self.failure = error
            raise
        return checked_outputs(self._manifest.model, inputs, results, self._warn)[OUTPUT]


def _of_like_length(order: list[int], lengths: list[int], most: int, spare: int) -> Iterator[list[int]]:
    """A call ends where the next input would add more padding than another call costs."""
    batch: list[int] = []
    for at in order:
        if len(batch) == most or sum(lengths[at] - lengths[it] for it in batch) > spare:
            yield batch
            batch = []
        batch.append(at)
    yield from filter(None, [batch])


def _encoded(vector: Array, body: EmbeddingBody) -> object:
    floats = vector.astype(np.dtype("<f4"))
    return (
        base64.b64encode(floats.tobytes()).decode() if body.encoding_format == "base64" else floats.tolist()
    )
