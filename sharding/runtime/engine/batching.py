"""Which tokens of which rows go into one call of `prefill` or `decode`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import PromptImage
from sharding.runtime.engine.request import Row
from sharding.theta.layout import Array

PADDING_TOKENS = 16  # so many cost less than another call


class Span(NamedTuple):
    row: Row
    start: int
    stop: int

    @property
    def images(self) -> list[PromptImage]:
        return [it for it in self.row.request.images if it.at[0] < self.stop and self.start < it.end]


def prompt_spans(rows: Sequence[Row], budget: int, capacity: Capacity) -> list[Span]:
    """A chunk of the first row, and of each other that fits beside it with little padding."""
    spans: list[Span] = []
    being_filled = set()
    for row in rows:
        tried = [*spans, Span(row, row.sent, row.chunk_stop(budget))]
        counts = [span.stop - span.start for span in tried]
        padded, key = len(tried) * max(counts), row.next_key()
        if (
            (not spans or padded <= min(budget, sum(counts) + PADDING_TOKENS * len(spans)))
            and max(span.start for span in tried) + max(counts) <= capacity.context
            and (key is None or key not in being_filled)  # it can share that page after this call
        ):
            spans = tried
            being_filled.add(key)
    return spans


def step_spans(rows: Sequence[Row], most: int, capacity: Capacity) -> list[Span]:
    """One token of up to `most` rows. Prompts that are being scored fill the rest of the batch."""
    spans = [Span(row, row.sent, row.sent + 1) for row in rows if row.unsent][:most]
    for row in (row for row in rows if not row.unsent):
        positions = range(row.wanted, row.sent)[: capacity.batch - len(spans)]
        spans += [Span(row, position, position + 1) for position in positions]
    return spans


def call_of(spans: Sequence[Span], capacity: Capacity) -> tuple[str, dict[str, Array]]:
    """The function's name, and its inputs."""
    starts, counts = [span.start for span in spans], [span.stop - span.start for span in spans]
    tokens = np.zeros((len(spans), max(counts)), np.int32)
    # Only as wide as the tokens in use, so that a step costs the same whatever the context.
    table = np.empty((len(spans), capacity.pages_for(max(starts) + max(counts))), np.int32)
    for place, (row, start, stop) in enumerate(spans):
        tokens[place, : stop - start] = row.tokens[start:stop]
        pages = row.pages[: table.shape[1]]
        table[place] = pages + pages[-1:] * (table.shape[1] - len(pages))
    by_row = {
        "start": starts,
        "count": counts,
        "total": [len(span.row.tokens) for span in spans],
        "slots": [span.row.slot for span in spans],
    }
    inputs = {name: np.array(values, np.int32) for name, values in by_row.items()}
    function = "decode" if max(counts) == 1 and min(starts) else "prefill"
    rings = [np.resize(np.array(span.row.ring, np.int32), table.shape[1]) for span in spans if span.row.ring]
    inputs |= {"tokens": tokens, "page_table": table, "window_table": np.array(rings or table)}
    if capacity.encoder:
        inputs |= (_of_sources if capacity.encoder.leaves_state else _of_pictures)(spans, capacity)
    return function, inputs


def _of_sources(spans: Sequence[Span], capacity: Capacity) -> dict[str, Array]:
    counts = np.array([span.row.request.asked_tokens for span in spans], np.int32)
    firsts = np.array([span.row.source_slot for span in spans], np.int32) * capacity.source_pages
    table = firsts[:, None] + np.arange(capacity.pages_for(counts.max()), dtype=np.int32)
    return {"source_count": counts, "source_table": table}


def _of_pictures(spans: Sequence[Span], capacity: Capacity) -> dict[str, Array]:
    shape = (len(spans), max(span.stop - span.start for span in spans))
    features = np.zeros((*shape, capacity.feature_width), np.float32)
    ends, places = np.zeros(shape, np.int32), np.zeros((*shape, 3), np.int32)
    for place, span in enumerate(spans):
        for image in span.images:
            assert image.features is not None
            within = (image.at >= span.start) & (image.at < span.stop)
            features[place, image.at[within] - span.start] = image.features[within]
            ends[place, image.at[within] - span.start] = image.end
        if capacity.has_places:
            places[place, : span.stop - span.start] = span.row.places[span.start : span.stop]
    return {"image_features": features, "image_ends": ends, "places": places}
