"""/v1/embeddings, for an encoder whose bundle gives `embeddings`."""

import asyncio
import base64
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.engine.pipeline import Pipeline
from sharding.runtime.inputs.forward import checked_outputs, takes_text, text_inputs
from sharding.runtime.inputs.tokenizer import LONGEST_TOKEN, Tokenizer
from sharding.runtime.server.bodies import EmbeddingBody, listed
from sharding.runtime.server.failures import Refusal
from sharding.theta.layout import Array

OUTPUT = "embeddings"


def check_embeds(manifest: Manifest) -> None:
    if not takes_text(manifest) or all(spec.name != OUTPUT for spec in manifest.model.outputs):
        raise InputError(
            f"this {manifest.model.family} model neither generates text nor gives `{OUTPUT}` of it",
            hint="export a sentence-transformers folder, or call it with `shardc run` or `sharding.load`",
        )


class Embeddings:
    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, pipeline: Pipeline, warn: Callable[[str], None]
    ) -> None:
        self.failure: Exception | None = None  # of the devices
        self._manifest, self._tokenizer, self._pipeline, self._warn = manifest, tokenizer, pipeline, warn
        self._width = next(spec.shape[-1] for spec in manifest.model.outputs if spec.name == OUTPUT)

    def calls_of(self, body: EmbeddingBody) -> tuple[list[int], list[Values], int]:
        """The inputs' order, shortest first to spare padding; their calls; and how many tokens they have."""
        if body.dimensions not in (None, self._width):
            raise Refusal(f"this model's embeddings have {self._width} dimensions", "dimensions")
        rows = [self._tokens(it, f"input {n}") for n, it in enumerate(listed(body.input, "input"), start=1)]
        order, size = sorted(range(len(rows)), key=lambda at: len(rows[at])), self._manifest.limits["batch"]
        batches = [[rows[at] for at in order[first : first + size]] for first in range(0, len(rows), size)]
        calls = [text_inputs(self._manifest, self._tokenizer.padded(it, len(it[-1]))) for it in batches]
        return order, list(calls), sum(map(len, rows))

    async def data_of(
        self, body: EmbeddingBody, order: list[int], calls: list[Values]
    ) -> list[dict[str, Any]]:
        """Only enough calls are under way to fill the stages, so that other clients get their turn."""
        flying: deque[tuple[Values, Future[Values]]] = deque()
        vectors: list[Array] = []
        for number, inputs in enumerate(calls, start=1):
            flying.append((inputs, self._pipeline.submit("forward", inputs)))
            while len(flying) > (self._pipeline.depth if number < len(calls) else 0):
                vectors.extend(await self._vectors(*flying.popleft()))
        by_index = dict(zip(order, vectors, strict=True))
        return [
            {"object": "embedding", "index": index, "embedding": _encoded(by_index[index], body)}
            for index in range(len(order))
        ]

    async def _vectors(self, inputs: Values, future: Future[Values]) -> Array:
        try:
            # Shielded, since a call that one stage has seen must reach them all.
            results = await asyncio.shield(asyncio.wrap_future(future))
        except Exception as error:
            self.failure = error
            raise
        return checked_outputs(self._manifest.model, inputs, results, self._warn)[OUTPUT]

    def _tokens(self, given: str | Sequence[int], name: str) -> Sequence[int]:
        context = self._manifest.limits["context"]
        if isinstance(given, str) and len(given) <= LONGEST_TOKEN * context:
            given = self._tokenizer.encode(given, name)
        if len(given) > context:
            size = f"{len(given)} {'characters' if isinstance(given, str) else 'tokens'}"
            message = f"{name} has {size}, which is past the bundle's `limits.context` of {context}"
            raise TooLong(message, hint="shorten it, or export with a larger limit")
        if not given:
            raise InputError(f"{name} has no tokens")
        assert not isinstance(given, str)
        return given


def _encoded(vector: Array, body: EmbeddingBody) -> object:
    floats = vector.astype(np.dtype("<f4"))
    return (
        base64.b64encode(floats.tobytes()).decode() if body.encoding_format == "base64" else floats.tolist()
    )
