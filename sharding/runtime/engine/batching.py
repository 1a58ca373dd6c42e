"""From the spans that a step computes to its inputs."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sharding.ir.batch import Batch, Choices
from sharding.runtime.engine.sampling import GREEDY, Draw
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.combined import State
from sharding.theta.layout import Array


class Wanted(NamedTuple):
    """One of a step's outputs."""

    sequence: Sequence
    position: int
    kept: int | None  # the index of its whole logits, if it gets them
    is_chosen: bool  # by the module
    epoch: int


class PreparedStep:
    """All of a step's inputs but its tokens, the last of which may still be on their way."""

    def __init__(self, spans: list[Span], state: State) -> None:
        self.spans, self.wanted = spans, list[Wanted]()
        indices, kept, settings, offset = list[int](), list[int](), list[tuple[float, ...]](), 0
        for sequence, start, stop in spans:
            request = sequence.request
            for position in range(max(start, sequence.wanted), stop):
                new = position + 1 - len(request.prompt)
                draw = GREEDY if new < 0 else None if request.search else request.sampler.draw(new)
                keeps = draw is None or request.keeps_logits
                self.wanted.append(
                    Wanted(sequence, position, len(kept) if keeps else None, draw is not None, sequence.epoch)
                )
                if keeps:
                    kept.append(len(indices))
                indices.append(offset + position - start)
                target = request.prompt[position + 1] if new < 0 else -1
                settings.append((*(draw or GREEDY), target, request.logprobs or 0))
            offset += stop - start
        self._rows, self._choices = _rows(spans, state, indices), _choices(settings, kept)
        self.wants_all = len(indices) == offset  # an output for every token, as when rows only decode

    def inputs(self) -> dict[str, Array]:
        tokens = [token for sequence, start, stop in self.spans for token in sequence.tokens[start:stop]]
        return _with_tokens(self.spans, self._rows, tokens) | self._choices.named()


def guessing_inputs(
    spans: list[Span], state: State, tokens: list[int], draws: list[Draw | None]
) -> dict[str, Array]:
    """Those of a drafter's step, which wants an output at the end of each span that has a draw."""
    ends = accumulate(stop - start for _, start, stop in spans)
    wanted = [end - 1 for end, draw in zip(ends, draws, strict=True) if draw]
    choices = _choices([(*draw, -1, 0) for draw in draws if draw], [])
    return _with_tokens(spans, _rows(spans, state, wanted), tokens) | choices.named()


def _rows(spans: list[Span], state: State, wanted: list[int]) -> dict[str, Array]:
    _, starts, stops = zip(*spans, strict=True)
    start, stop = np.array([starts, stops], np.int32)
    count = stop - start
    offsets = count.cumsum(dtype=np.int32) - count
    positions = np.arange(count.sum(), dtype=np.int32) + np.repeat(start - offsets, count)
    rows = {"positions": positions, "offsets": offsets, "start": start, "count": count}
    return rows | {"wanted": np.array(wanted, np.int32), **state.inputs(spans)}


def _choices(settings: list[tuple[float, ...]], kept: list[int]) -> Choices[Array]:
    """Each of the `settings` is a draw, a target and how many tokens to list."""
    table = np.array(settings, np.float64).reshape(len(settings), len(GREEDY) + 2)
    temperature, top_p, min_p = table[:, :3].T.astype(np.float32)
    numbers = table[:, 3:].astype(np.int32)
    return Choices(
        temperature,
        top_p,
        min_p,
        top_k=numbers[:, 0],
        seeds=numbers[:, 1:3],
        targets=numbers[:, 3],
        listed=numbers[:, 4],
        kept=np.array(kept, np.int32),
    )


def _with_tokens(spans: list[Span], rows: dict[str, Array], tokens: list[int]) -> dict[str, Array]:
    total = np.array([len(span.sequence.tokens) for span in spans], np.int32).repeat(rows["count"])
    return Batch(tokens=np.array(tokens, np.int32), total=total, **rows).named()
