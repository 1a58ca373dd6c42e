"""The calls that the engine makes for some rows, noted so that one stage at a time can take them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from sharding.bundle.manifest import Manifest
from sharding.ir.encoder import ENCODE
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.scheduler import Engine
from sharding.theta.layout import Array


@dataclass(frozen=True)
class Trial:
    function: str
    inputs: dict[str, Array]
    rows: tuple[int, ...] = ()  # of a decoder's passage, by their place in the call


@dataclass(frozen=True)
class Passage:
    """Rows of tokens, and the calls that go through them."""

    tokens: Array
    trials: list[Trial]
    pools: PoolSizes
    source: EncoderInput | None = None
    image: PromptImage | None = None


class _Notes:
    depth = 1

    def __init__(self, pools: PoolSizes) -> None:
        self.trials: list[Trial] = []
        self._pools = pools

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        # Mirrored, so that no page or slot is where its number suggests.
        pools = zip(("page_table", "slots", "window_table", "source_table"), self._pools, strict=True)
        mirrored = {name: size - 1 - inputs[name] for name, size in pools if name in inputs}
        rows = tuple(inputs["slots"].tolist()) if function != ENCODE else ()  # a new engine's are in order
        self.trials.append(Trial(function, {**inputs, **mirrored}, rows))
        future: Future[Values] = Future()
        future.set_result({"logits": np.zeros((len(rows), 1))})
        return future


def record_calls(
    manifest: Manifest,
    tokens: Array,
    lengths: Sequence[int],
    steps: int,
    source: EncoderInput | None = None,
    image: PromptImage | None = None,
) -> Passage:
    """Each row's prompt has its length, and the engine is told to choose the tokens that follow it."""
    whole = Capacity.of(manifest)
    context = whole.context + 1  # the last token that it chooses goes into no call
    pages = len(tokens) * whole.pages_for(tokens.shape[1] + 1)
    capacity = replace(whole, batch=len(tokens), context=context, pages=pages)
    notes = _Notes(capacity.pools)
    engine = Engine(notes, manifest.model, capacity)

    def request(row: list[int], length: int) -> Request:
        following = iter(row[length:])
        images = [image] if image else []
        return Request(row[:length], steps + 1, lambda _: next(following, 0), source=source, images=images)

    if image:  # its features are the reference's, so that a fault shows in the stage that has it
        notes.submit(ENCODE, image.source.call(0))
    for row, length in zip(tokens.tolist(), lengths, strict=True):
        engine.add(request(row, length))
    while engine.is_busy:
        engine.step()
    return Passage(tokens, notes.trials, capacity.pools, source, image)
