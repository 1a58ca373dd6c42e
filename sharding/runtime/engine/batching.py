"""From the rows of a batch to the calls of `prefill` and `decode` that bring them one token further."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sharding.theta.layout import Array

CHUNK_TOKENS = 256  # in one call of `prefill`, over all its rows; this bounds the activations' memory
SHORTEST_CHUNK = 32  # below this, padding a row costs less than another pass over the weights


@dataclass(frozen=True, eq=False)
class Row:
    index: int
    tokens: list[int]  # the prompt, and then what is generated
    prompt_length: int
    pages: range

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class Call:
    function: str
    inputs: dict[str, Array]
    ends: dict[int, Row]  # the rows that it takes to their last token, by their place in the call


def next_calls(rows: Sequence[Row], page_size: int, refill_at: int | None) -> Iterator[Call]:
    """The calls after which each row has the logits of its last token."""
    afresh = [row for row in rows if len(row.tokens) == row.prompt_length or len(row.tokens) - 1 == refill_at]
    if growing := [row for row in rows if row not in afresh]:
        yield _call("decode", growing, [len(row.tokens) - 1 for row in growing], 1, page_size)
    start = 0
    while afresh:
        left = [len(row.tokens) - start for row in afresh]
        length = min(max(left), max(SHORTEST_CHUNK, min(*left, CHUNK_TOKENS // len(afresh))))
        yield _call("prefill", afresh, [start] * len(afresh), length, page_size)
        start += length
        afresh = [row for row in afresh if len(row.tokens) > start]


def _call(function: str, rows: Sequence[Row], starts: Sequence[int], length: int, page_size: int) -> Call:
    taken = [row.tokens[start : start + length] for row, start in zip(rows, starts, strict=True)]
    # Only as wide as the tokens in use, so that a step costs the same whatever the context.
    used = np.arange(-(-(max(starts) + length) // page_size))
    inputs = {
        "tokens": [tokens + [0] * (length - len(tokens)) for tokens in taken],
        "start": starts,
        "count": [len(tokens) for tokens in taken],
        "total": [len(row.tokens) for row in rows],
        "slots": [row.index for row in rows],
        "page_table": [np.minimum(row.pages.start + used, row.pages[-1]) for row in rows],
    }
    ends = {place: row for place, row in enumerate(rows) if starts[place] + length >= len(row.tokens)}
    return Call(function, {name: np.array(value, np.int32) for name, value in inputs.items()}, ends)
