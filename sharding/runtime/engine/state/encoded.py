"""What `encode` leaves: a source's pages for cross-attention, or an image's features.

A sequence waits for its call of `encode`, and the others go on meanwhile.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from sharding.ir.paging import pages_for
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import PromptImage
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.state.manager import Manager
from sharding.runtime.engine.state.pool import Pool
from sharding.theta.layout import Array

Encode = Callable[[Values], Future[Values]]


class _Encoded(Manager):
    def __init__(self, capacity: Capacity, encode: Encode) -> None:
        self._capacity, self._submit = capacity, encode
        self._calls: deque[Future[Values]] = deque()

    def _encode(self, inputs: Values) -> Future[Values]:
        self._calls.append(self._submit(inputs))
        return self._calls[-1]

    def awaited(self) -> Future[Values] | None:
        while self._calls and self._calls[0].done():
            self._calls.popleft().result()  # a device's failure is the engine's
        return self._calls[0] if self._calls else None


class Sources(_Encoded):
    """Each block of the pool is the pages of one source. Sequences with an equal source share it."""

    def __init__(self, capacity: Capacity, encode: Encode) -> None:
        super().__init__(capacity, encode)
        self.pool = Pool(capacity.batch)
        self._blocks: dict[Sequence, int] = {}
        self._encodings: dict[int, Future[Values]] = {}

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        if sequence in self._blocks:
            return True
        source = sequence.request.source
        assert source
        if (block := self.pool.find(source.key)) is not None:
            self.pool.retain(block)
        elif self.pool.free:
            self.pool.publish(block := self.pool.take(), source.key)
            self._encodings[block] = self._encode(source.call(block * self._capacity.source_pages))
        else:
            return False
        self._blocks[sequence] = block
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._blocks[child] = self.pool.retain(self._blocks[parent])

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        if (block := self._blocks.pop(sequence, None)) is not None:
            self.pool.release([block])

    def limit(self, sequence: Sequence, stop: int) -> int:
        encoding = self._encodings[self._blocks[sequence]]
        if not encoding.done():
            return sequence.computed
        encoding.result()
        return stop

    def inputs(self, spans: list[Span], width: int) -> dict[str, Array]:
        counts = np.array([span.sequence.request.asked_tokens for span in spans], np.int32)
        firsts = (
            np.array([self._blocks[span.sequence] for span in spans], np.int32) * self._capacity.source_pages
        )
        table = firsts[:, None] + np.arange(pages_for(counts.max()), dtype=np.int32)
        return {"source_count": counts, "source_table": table}


class Images(_Encoded):
    """Features stay with their image on the host. An image whose tokens are all cached is never encoded."""

    def __init__(self, capacity: Capacity, encode: Encode) -> None:
        super().__init__(capacity, encode)
        self._encodings: dict[Sequence, Future[Values]] = {}  # of the next image that each needs

    def release(self, sequence: Sequence, *, is_spoiled: bool = False) -> None:
        self._encodings.pop(sequence, None)

    def share(self, sequence: Sequence, stop: int) -> None:
        self.release(sequence)

    def limit(self, sequence: Sequence, stop: int) -> int:
        """An image that is seen whole goes into one step, even past `stop`."""
        assert self._capacity.encoder
        for image in _images(Span(sequence, sequence.computed, stop)):
            begin = max(int(image.at[0]), sequence.computed)
            if image.features is None:
                if sequence not in self._encodings:
                    self._encodings[sequence] = self._encode(image.source.call(0))
                if not self._encodings[sequence].done():
                    return begin
                image.features = self._encodings.pop(sequence).result()["features"]
            if self._capacity.encoder.is_seen_whole and stop < image.end:
                return begin if begin > sequence.computed else image.end
        return stop

    def inputs(self, spans: list[Span], width: int) -> dict[str, Array]:
        step, offset = sum(span.stop - span.start for span in spans), 0
        features, ends = np.zeros((step, self._capacity.feature_width), np.float32), np.zeros(step, np.int32)
        for span in spans:
            for image in _images(span):
                assert image.features is not None
                within = (image.at >= span.start) & (image.at < span.stop)
                features[image.at[within] - span.start + offset] = image.features[within]
                ends[image.at[within] - span.start + offset] = image.end
            offset += span.stop - span.start
        inputs: dict[str, Array] = {"image_features": features, "image_ends": ends}
        if self._capacity.has_position_ids:
            inputs["places"] = np.concatenate([it.sequence.position_ids[it.start : it.stop] for it in spans])
        return inputs


def _images(span: Span) -> Iterator[PromptImage]:
    return (it for it in span.sequence.request.images if it.at[0] < span.stop and span.start < it.end)
