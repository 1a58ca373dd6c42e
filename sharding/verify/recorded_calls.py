"""The calls that the engine makes for some rows, recorded so that one stage at a time can take them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from sharding.bundle.manifest import Manifest
from sharding.ir.batch import Batch, Outputs
from sharding.ir.functions import ENCODE, STEP
from sharding.ir.paging import PoolSizes, pages_for
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import EncoderInput, PromptImage
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.padded import padded_calls
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.sampling import Sampler, Sampling
from sharding.theta.layout import Array

Token = tuple[int, int]  # a row of a passage, and a position in it


@dataclass(frozen=True)
class Trial:
    """One call of a bundle."""

    function: str
    inputs: Values
    computed: Sequence[Token] = ()  # a decoder's tokens, in the call's order
    answered: Sequence[Token] = ()  # those after which it gives logits


@dataclass(frozen=True)
class Passage:
    """Rows of tokens, and the calls that go through them."""

    tokens: Array
    trials: list[Trial]
    pools: PoolSizes
    source: EncoderInput | None = None
    image: PromptImage | None = None


class _Recorder:
    """Stands in for the stages, and answers each step with the passage's next tokens."""

    depth = 1

    def __init__(self, tokens: Array, lengths: Sequence[int], capacity: Capacity) -> None:
        self.trials: list[Trial] = []
        self._tokens, self._capacity = np.pad(tokens, ((0, 0), (0, 1))), capacity
        self._ends = np.cumsum(list(map(pages_for, lengths)))  # a new pool gives its pages out in order

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        # Mirrored, so that no page or slot is where its number suggests.
        pools = zip(
            ("page_table", "slots", "window_table", "source_table"), self._capacity.pools, strict=True
        )
        mirrored = {**inputs, **{name: size - 1 - inputs[name] for name, size in pools if name in inputs}}
        future: Future[Values] = Future()
        if function != STEP:
            self.trials.append(Trial(function, mirrored))
            future.set_result({})
            return future
        batch = Batch.among(inputs)
        rows = self._ends.searchsorted(batch.page_table[:, 0], "right").repeat(batch.count)
        computed = list(zip(rows.tolist(), batch.positions.tolist(), strict=True))
        answered = [computed[index] for index in batch.wanted]
        self.trials.append(Trial(STEP, mirrored, computed, answered))
        following = np.array([self._tokens[row, position + 1] for row, position in answered], np.int32)
        future.set_result(Outputs[Array](following, *[np.zeros((len(following), 1))] * 4).named())
        return future


def record_calls(
    manifest: Manifest,
    tokens: Array,
    lengths: Sequence[int],
    steps: int,
    source: EncoderInput | None = None,
    image: PromptImage | None = None,
) -> Passage:
    """Each row's prompt has its length, and the tokens after that are generated.

    The calls go through the rows with `prefill` and `decode`, and again with `step` if the bundle has that.
    """
    whole = Capacity.of(manifest)
    context = whole.context + 1  # the last token that it chooses goes into no call
    pages = len(tokens) * pages_for(tokens.shape[1] + 1)
    capacity = replace(whole, batch=len(tokens), context=context, pages=pages, snapshots=0)
    recorder = _Recorder(tokens, lengths, capacity)
    engine = Engine(recorder, manifest.model, capacity)
    if image:  # its features are the reference's, so that a fault shows in the stage that has it
        recorder.submit(ENCODE, image.source.call(0))
    for row, length in zip(tokens.tolist(), lengths, strict=True):
        sampler, images = Sampler(Sampling(), row[:length]), [image] if image else []
        engine.add(Request(row[:length], steps + 1, sampler, source=source, images=images, keeps_logits=True))
        engine.scheduler.waiting[-1].may_share = False
    while engine.is_busy:
        engine.step()
    flat = [trial for trial in recorder.trials if trial.function == STEP]
    trials = [trial for trial in recorder.trials if trial.function != STEP]
    for trial in flat:
        for function, inputs, pieces in padded_calls(Batch.among(trial.inputs), capacity):
            computed = [token for piece in pieces for token in trial.computed[piece.first : piece.stop]]
            trials.append(Trial(function, inputs, computed, [trial.computed[it.stop - 1] for it in pieces]))
    return Passage(
        tokens, trials + flat if STEP in manifest.model.functions else trials, capacity.pools, source, image
    )
