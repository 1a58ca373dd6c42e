"""Which calls a request becomes, seen by a pipeline that only keeps the tokens that it is given."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.bundle import Bundle
from sharding.bundle import manifest as m
from sharding.errors import ShardcError
from sharding.runtime.engine.batching import CHUNK_TOKENS, SHORTEST_CHUNK
from sharding.runtime.engine.generate import Request, generate

VOCABULARY, PAGE = 23, 16


def follower(tokens):
    """The next token of a model that depends on every token and its position."""
    return sum(position * token + 1 for position, token in enumerate(tokens, start=1)) % VOCABULARY


class Recorder:
    """Keeps tokens in pages as a module keeps keys, and notes how many calls were under way at once."""

    def __init__(self, depth=1, scale=1.0):
        self.depth, self.scale, self.calls, self.flying, self.busiest = depth, scale, [], 0, 0

    def launch(self, room):
        self.cache = np.zeros((room.pages, PAGE), int)
        return nullcontext(self)

    def submit(self, function, inputs):
        self.calls.append(SimpleNamespace(function=function, **inputs))
        assert 0 <= inputs["page_table"].min() <= inputs["page_table"].max() < len(self.cache)
        logits = []
        for tokens, start, count, table in zip(
            *(inputs[name] for name in ("tokens", "start", "count", "page_table")), strict=True
        ):
            assert count >= 1
            seen = np.arange(start + count)
            self.cache[table[seen[start:] // PAGE], seen[start:] % PAGE] = tokens[:count]
            logits.append(np.eye(VOCABULARY)[follower(self.cache[table[seen // PAGE], seen % PAGE])])
        self.flying += 1
        self.busiest = max(self.busiest, self.flying)
        return SimpleNamespace(result=lambda: self._land(logits))

    def _land(self, logits):
        self.flying -= 1
        return {"logits": np.float32(logits) + self.scale - 1}


def run(recorder, request, context=2048, refill_at=None):
    tokens = m.InputSpec("tokens", "int32", ("batch", "length"), below=VOCABULARY)
    model = m.Model("llama", "decoder", "float32", {}, (tokens,), (), PAGE, refill_at)
    manifest = m.Manifest(1, "", "", model, {"batch": 8, "context": context}, m.Weights(None, {}, {}), ())
    return generate(Bundle(None, manifest), request, recorder.launch)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=8),
    depth=st.integers(1, 4),
    new=st.integers(1, 20),
    stop=st.sets(st.integers(0, VOCABULARY - 1), max_size=3),
    refill_at=st.none() | st.integers(1, 40),
)
def test_every_row_goes_on_as_it_would_alone(lengths, depth, new, stop, refill_at):
    prompts = [
        np.random.default_rng(row).integers(VOCABULARY, size=n).tolist() for row, n in enumerate(lengths)
    ]
    recorder = Recorder(depth)
    generation = run(recorder, Request(prompts, new, stop), refill_at=refill_at)
    for prompt, found in zip(prompts, generation.tokens, strict=True):
        alone = [follower(prompt)]
        while len(alone) < new and alone[-1] not in stop:
            alone.append(follower(prompt + alone))
        assert found == alone
    for call in recorder.calls:
        assert call.tokens.size <= max(CHUNK_TOKENS, SHORTEST_CHUNK * len(call.tokens))
        assert call.start.max() + call.tokens.shape[1] <= call.total.max()  # padding stays within the context
        assert call.function == "prefill" or call.tokens.shape[1] == 1


@pytest.mark.parametrize("prompts", [[[1], [2], [3], [4]], [[5] * 1000]])
def test_micro_batches_and_chunks_keep_every_stage_busy(prompts):
    recorder = Recorder(depth=3)
    run(recorder, Request(prompts, 4))
    assert recorder.busiest == 3


def test_the_context_changes_neither_the_cache_nor_the_calls():
    short, long = Recorder(), Recorder()
    run(short, Request([[1] * 20], 20), context=64)
    run(long, Request([[1] * 20], 20), context=8192)
    assert len(short.cache) == len(long.cache) == 3
    assert [call.page_table.shape for call in short.calls] == [call.page_table.shape for call in long.calls]


def test_a_row_is_prefilled_again_once_as_it_outgrows_refill_at():
    recorder = Recorder()
    run(recorder, Request([[1] * 4], 5), refill_at=5)
    steps = [(call.function, call.start[0], call.total[0]) for call in recorder.calls]
    assert steps == [
        ("prefill", 0, 4),
        ("decode", 4, 5),
        ("prefill", 0, 6),
        ("decode", 6, 7),
        ("decode", 7, 8),
    ]


def test_without_a_number_as_many_tokens_come_as_fit():
    assert len(run(Recorder(), Request([[1] * 10]), context=16).tokens[0]) == 6


def test_logits_that_are_not_numbers_are_no_result():
    with pytest.raises(ShardcError, match="the logits of prompt 1 at position 1 are not finite"):
        run(Recorder(scale=np.nan), Request([[1, 2]]))
