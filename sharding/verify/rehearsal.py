"""The calls that the engine makes for some rows, noted so that one stage at a time can take them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from sharding.bundle.manifest import Manifest
from sharding.ir.paging import Room
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.rows import Request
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
    room: Room


class _Notes:
    depth = 1

    def __init__(self, room: Room) -> None:
        self.trials: list[Trial] = []
        self._room = room

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        # Mirrored, so that no page or slot is where its number suggests.
        pages, slots = self._room.pages - 1 - inputs["page_table"], self._room.slots - 1 - inputs["slots"]
        rows = tuple(inputs["slots"].tolist())  # a new engine hands them out in order
        windows = self._room.window_pages - 1 - inputs["window_table"]
        mirrored = {"page_table": pages, "window_table": windows, "slots": slots}
        self.trials.append(Trial(function, {**inputs, **mirrored}, rows))
        future: Future[Values] = Future()
        future.set_result({"logits": np.zeros((len(rows), 1))})
        return future


def rehearsed(manifest: Manifest, tokens: Array, lengths: Sequence[int], steps: int) -> Passage:
    """Each row's prompt has its length, and the engine is told to choose the tokens that follow it."""
    whole = Capacity.of(manifest)
    context = whole.context + 1  # the last token that it chooses goes into no call
    pages = len(tokens) * whole.pages_for(tokens.shape[1] + 1)
    capacity = replace(whole, batch=len(tokens), context=context, pages=pages)
    notes = _Notes(capacity.room)
    engine = Engine(notes, manifest.model, capacity)

    def request(row: list[int], length: int) -> Request:
        following = iter(row[length:])
        return Request(row[:length], steps + 1, lambda _: next(following, 0))

    for row, length in zip(tokens.tolist(), lengths, strict=True):
        engine.add(request(row, length))
    while engine.is_busy:
        engine.step()
    return Passage(tokens, notes.trials, capacity.room)
