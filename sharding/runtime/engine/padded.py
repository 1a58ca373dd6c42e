"""The adapter for bundles of manifest versions 1 and 2, which have `prefill` and `decode` but no `step`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from sharding.ir.batch import MOST_LISTED, NON_FINITE, Batch, Choices, Outputs
from sharding.ir.functions import DECODE, PREFILL, STEP
from sharding.ir.paging import PAGE_SIZE, PAGES, SOURCE_PAGES, WINDOW_PAGES, pages_for
from sharding.runtime.device.loaded import COPY, ZEROS, Values, copy_inputs
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.engine.sampling import Draw, drawn, score_of
from sharding.theta.layout import Array

_BY_ROW = ("slots", "page_table", "window_table", "source_count", "source_table")
_BY_TOKEN = ("tokens", "image_features", "image_ends", "places")


class Piece(NamedTuple):
    """One row of a padded call: some of a step's tokens, by their indices."""

    row: int
    first: int
    stop: int


def padded_calls(batch: Batch[Array], capacity: Capacity) -> Iterator[tuple[str, Values, list[Piece]]]:
    """The calls that do a step's work. Each gives the logits after the last token of each of its pieces."""
    wanted, single = batch.wanted.tolist(), []
    for row, (first, stop) in enumerate(
        zip(batch.offsets.tolist(), (batch.offsets + batch.count).tolist(), strict=True)
    ):
        inner = [index for index in wanted if first <= index < stop - 1]
        # With paged state a token can be computed again, as a row of its own. A slot takes each only once.
        edges = [first, *(index + 1 for index in inner if capacity.has_slots), stop]
        for piece in map(Piece, [row] * len(edges), edges, edges[1:]):
            if stop - first == 1 and batch.start[row]:
                single.append(piece)
            else:
                yield PREFILL, _padded(batch, [piece]), [piece]
        single += [Piece(row, index, index + 1) for index in inner if not capacity.has_slots]
    for at in range(0, len(single), capacity.batch):
        pieces = single[at : at + capacity.batch]
        inputs = _padded(batch, pieces)
        yield DECODE if inputs["start"].min() else PREFILL, inputs, pieces


def _padded(batch: Batch[Array], pieces: Sequence[Piece]) -> dict[str, Array]:
    """The pieces are equally long."""
    rows, firsts, stops = np.array(pieces, np.int32).T
    named, indices = batch.named(), firsts[:, None] + np.arange(stops[0] - firsts[0])
    inputs = {name: named[name][rows] for name in _BY_ROW if name in named}
    inputs |= {name: named[name][indices] for name in _BY_TOKEN if name in named}
    return inputs | {
        "start": batch.positions[firsts],
        "count": stops - firsts,
        "total": named["total"][firsts],
    }


class PaddedStages:
    """Stages that take `step` although their modules do not. The host chooses the tokens."""

    def __init__(self, stages: Stages, capacity: Capacity) -> None:
        self._stages, self._capacity, self.depth = stages, capacity, stages.depth
        self._has_seen_nan = False

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        if function != STEP:
            if self._has_seen_nan and "source_table" in inputs:
                self._stages.submit(COPY, copy_inputs(SOURCE_PAGES, ZEROS, inputs["source_table"][0, -1]))
            return self._stages.submit(function, inputs)
        batch, done = Batch.among(inputs), Future[Values]()
        if self._has_seen_nan:
            self._clear_new_pages(batch)
        calls = [
            (self._stages.submit(name, given), pieces)
            for name, given, pieces in padded_calls(batch, self._capacity)
        ]

        def finish(_: object) -> None:
            try:
                after = {
                    piece.stop - 1: logits
                    for future, pieces in calls
                    for piece, logits in zip(pieces, future.result()["logits"], strict=True)
                }
                self._has_seen_nan |= not all(np.isfinite(it.max()) for it in after.values())
                done.set_result(
                    chosen_on_host([after[it] for it in batch.wanted.tolist()], Choices.among(inputs)).named()
                )
            except BaseException as error:
                done.set_exception(error)

        calls[-1][0].add_done_callback(finish)
        return done

    def _clear_new_pages(self, batch: Batch[Array]) -> None:
        """These modules read a whole page, so NaN that a former sequence left there would spread."""
        for pool, tables in ((PAGES, batch.page_table), (WINDOW_PAGES, batch.window_table)):
            for row, stop in enumerate((batch.start + batch.count).tolist()):
                if tables is not None and pages_for(stop) > pages_for(batch.start[row]):
                    self._stages.submit(COPY, copy_inputs(pool, ZEROS, tables[row, (stop - 1) // PAGE_SIZE]))


def chosen_on_host(logits: Sequence[Array], choices: Choices[Array]) -> Outputs[Array]:
    """What a module's `step` gives for these logits."""
    tokens, logprobs = np.full(len(logits), NON_FINITE, np.int32), np.zeros(len(logits), np.float32)
    top_tokens = np.zeros((len(logits), MOST_LISTED), np.int32)
    top_logprobs = np.full(top_tokens.shape, -np.inf, np.float32)
    settings = (choices.temperature, choices.top_p, choices.min_p, choices.top_k, *choices.seeds.T)
    for at, draw in enumerate(map(Draw, *(it.tolist() for it in settings))):
        if np.isfinite(logits[at].max()):
            tokens[at] = drawn(logits[at], draw) if choices.targets[at] < 0 else choices.targets[at]
            _, logprobs[at], likeliest = score_of(logits[at], tokens[at], choices.listed[at])
            for rank, listed in enumerate(likeliest):
                top_tokens[at, rank], top_logprobs[at, rank] = listed
    return Outputs(tokens, logprobs, top_tokens, top_logprobs, np.array([logits[it] for it in choices.kept]))
