"""From the spans that a step computes to its inputs."""

from typing import NamedTuple

import numpy as np

from sharding.ir.batch import Batch, Choices
from sharding.runtime.engine.sampling import GREEDY
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.combined import State
from sharding.theta.layout import Array


class Wanted(NamedTuple):
    """One of a step's outputs."""

    sequence: Sequence
    position: int
    kept: int | None  # the index of its whole logits, if it gets them
    is_chosen: bool  # by the module


class PreparedStep:
    """All of a step's inputs but its tokens, the last of which may still be on their way."""

    def __init__(self, spans: list[Span], state: State) -> None:
        self.spans, self.wanted = spans, list[Wanted]()
        offsets, indices, kept, settings, offset = [], list[int](), list[int](), [], 0
        for sequence, start, stop in spans:
            request = sequence.request
            for position in range(max(start, sequence.wanted), stop):
                new = position + 1 - len(request.prompt)
                draw = GREEDY if new < 0 else None if request.search else request.sampler.draw(new)
                keeps = draw is None or request.keeps_logits
                self.wanted.append(Wanted(sequence, position, len(kept) if keeps else None, draw is not None))
                if keeps:
                    kept.append(len(indices))
                indices.append(offset + position - start)
                target = request.prompt[position + 1] if new < 0 else -1
                settings.append((*(draw or GREEDY), target, request.logprobs or 0))
            offsets.append(offset)
            offset += stop - start
        _, starts, stops = zip(*spans, strict=True)
        first, start_of, stop_of = np.array([offsets, starts, stops], np.int32)
        count = stop_of - start_of
        positions = np.arange(offset, dtype=np.int32) + np.repeat(start_of - first, count)
        self._rows = {"positions": positions, "offsets": first, "start": start_of, "count": count}
        self._rows |= {"wanted": np.array(indices, np.int32), **state.inputs(spans)}
        table = np.array(settings, np.float64).reshape(len(settings), len(GREEDY) + 2)
        temperature, top_p, min_p = table[:, :3].T.astype(np.float32)
        numbers = table[:, 3:].astype(np.int32)
        self._choices = Choices(
            temperature,
            top_p,
            min_p,
            top_k=numbers[:, 0],
            seeds=numbers[:, 1:3],
            targets=numbers[:, 3],
            listed=numbers[:, 4],
            kept=np.array(kept, np.int32),
        )

    def inputs(self) -> dict[str, Array]:
        tokens = [token for sequence, start, stop in self.spans for token in sequence.tokens[start:stop]]
        total = np.array([len(span.sequence.tokens) for span in self.spans], np.int32).repeat(
            self._rows["count"]
        )
        batch = Batch(tokens=np.array(tokens, np.int32), total=total, **self._rows)
        return batch.named() | self._choices.named()
