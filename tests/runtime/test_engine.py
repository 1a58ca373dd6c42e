"""Which calls requests become, seen by a pipeline that only keeps the tokens that it is given."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding.bundle.manifest import Model
from sharding.errors import InputError, ShardcError
from sharding.ir.paging import CHUNK_TOKENS, PoolSizes
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.engine.request import Request
from sharding.runtime.engine.scheduler import Engine
from sharding.runtime.engine.service import Service

VOCABULARY, PAGE = 23, 16
ROOMY = Capacity(batch=8, context=2048, pages=1024, page_size=PAGE, vocabulary=VOCABULARY)
MODEL = Model("llama", "decoder", "float32", {}, (), ())


def follower(tokens, is_long=False):
    """The next token of a model that depends on every token and its position."""
    return int((np.arange(1, len(tokens) + 1) @ (np.array(tokens) + is_long) + len(tokens)) % VOCABULARY)


class Recorder:
    """Keeps tokens in pages and slots as a module keeps state, and checks what a module would trust."""

    def __init__(self, capacity=ROOMY, depth=1, **options):
        self.capacity, self.depth, self.calls, self.flying = capacity, depth, [], 0
        self.cache, self.slots = np.zeros((capacity.pages, PAGE), int), [0] * capacity.batch
        self.engine = Engine(self, MODEL, capacity, **options)

    def submit(self, function, inputs):
        self.flying += 1
        call, capacity = SimpleNamespace(function=function, flying=self.flying, **inputs), self.capacity
        self.calls.append(call)
        assert 0 <= call.page_table.min() <= call.page_table.max() < capacity.pages
        assert len(call.tokens) <= capacity.batch
        assert call.tokens.size <= CHUNK_TOKENS
        assert call.start.max() + call.tokens.shape[1] <= capacity.context
        assert function == "prefill" or (call.tokens.shape[1] == 1 and call.start.min())
        logits = []
        for tokens, start, count, total, slot, table in zip(
            call.tokens, call.start, call.count, call.total, call.slots, call.page_table, strict=True
        ):
            assert count >= 1
            if capacity.has_slots:
                assert start in (0, self.slots[slot])
                self.slots[slot] = start + count
            seen, is_long = np.arange(start + count), total > (capacity.refill_at or total)
            self.cache[table[seen[start:] // PAGE], seen[start:] % PAGE] = tokens[:count] + is_long
            logits.append(np.eye(VOCABULARY)[follower(self.cache[table[seen // PAGE], seen % PAGE])])
        return SimpleNamespace(result=lambda: self._land(logits))

    def _land(self, logits):
        self.flying -= 1
        return {"logits": np.float32(logits)}

    def finish(self, *requests):
        for each in requests:
            self.engine.add(each)
        events = []
        while self.engine.is_busy:
            events += self.engine.step()
        return events


def request(prompt, new=4, **options):
    return Request(prompt, new, lambda logits: int(logits.argmax()), **options)


def alone(asked, refill_at):
    """The likeliest token after each position that the request gets logits for."""
    tokens, is_long = list(asked.prompt), lambda: len(tokens) > (refill_at or len(tokens))
    likeliest = [follower(tokens[:n], is_long()) for n in range(1, len(tokens)) if asked.scores_prompt]
    for _ in range(max(asked.max_new_tokens, 1)):
        likeliest.append(follower(tokens, is_long()))
        tokens.append(likeliest[-1])
        if tokens[-1] in asked.ends:
            break
    return likeliest


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    depth=st.integers(1, 4),
    batch=st.integers(1, 8),
    pages=st.integers(2, 60),
    refill_at=st.none() | st.integers(1, 60),
    has_slots=st.booleans(),
)
def test_rows_that_join_leave_share_and_wait_go_on_as_they_would_alone(
    seed, depth, batch, pages, refill_at, has_slots
):
    capacity = Capacity(batch, 330, pages, PAGE, VOCABULARY, refill_at, has_slots)
    random, engine = np.random.default_rng(seed), Recorder(capacity, depth).engine
    openings = random.integers(VOCABULARY, size=(2, 330)).tolist()
    found, cancelled, finished = {}, set(), set()
    while len(found) < 20 or engine.is_busy:
        while len(found) < 20 and random.random() < 0.4:
            length = random.integers(1, min(capacity.longest, random.choice([40, 330])))
            own = random.integers(VOCABULARY, size=random.integers(min(length, 20))).tolist()
            prompt = openings[random.integers(2)][: length - len(own)] + own
            new = random.integers(min(capacity.longest - length, 40) + 1)
            asked = request(prompt, new, ends=range(random.integers(2)), scores_prompt=random.random() < 0.15)
            engine.add(asked)
            found[asked] = []
        if found and random.random() < 0.03:
            engine.cancel(leaving := list(found)[random.integers(len(found))])
            cancelled.add(leaving)
        for event in engine.step():
            assert (event.error, event.request in cancelled | finished) == (None, False)
            found[event.request].append(event.logits.argmax())
            if event.finish:
                finished.add(event.request)
    assert cancelled | finished == set(found)
    for asked, likeliest in found.items():
        wanted = alone(asked, refill_at)
        assert likeliest == (wanted if asked in finished else wanted[: len(likeliest)])
    assert sorted(engine.pool.take() for _ in range(engine.pool.free)) == list(range(pages))


@pytest.mark.parametrize("prompts", [[[n] for n in range(6)], [[5] * 1000], [[n] * 128 for n in range(8)]])
def test_groups_of_rows_and_chunks_keep_every_stage_busy(prompts):
    recorder = Recorder(depth=3, prompts_first=True)
    recorder.finish(*(request(prompt, 40 if prompts[1:] else 1) for prompt in prompts))
    assert np.mean([call.flying == 3 for call in recorder.calls]) > 0.85


def test_a_long_prompt_holds_up_neither_a_running_row_nor_a_short_prompt():
    recorder = Recorder()
    recorder.engine.add(request([1], 50))
    recorder.engine.step()
    long, short = request([2] * 2000), request([3] * 20)
    order = [event.request for event in recorder.finish(long, short)]
    assert order.index(short) < 5 < order.index(long)
    steps = [place for place, call in enumerate(recorder.calls) if call.function == "decode"]
    between = [sum(call.count.sum() for call in recorder.calls[a + 1 : b]) for a, b in pairwise(steps)]
    assert (max(between), sum(between) > 1500) == (CHUNK_TOKENS, True)


@pytest.mark.parametrize("together", [False, True])
def test_an_equal_start_is_computed_once(together):
    recorder, requests = Recorder(), [request([7] * 100 + [n], 1) for n in range(3)]
    events = recorder.finish(*requests) if together else [recorder.finish(it)[0] for it in requests]
    assert [event.reused for event in events] == [0, 96, 96]
    assert sum(call.count.sum() for call in recorder.calls) == 101 + 5 + 5


def test_the_context_changes_no_call():
    short, long = Recorder(replace(ROOMY, context=64)), Recorder()
    for recorder in (short, long):
        recorder.finish(request([1] * 20, 20))
    assert [call.page_table.shape for call in short.calls] == [call.page_table.shape for call in long.calls]
    assert ROOMY.just_for([40]).pools == PoolSizes(pages=3, slots=1)


def test_a_row_is_prefilled_again_once_as_it_outgrows_refill_at():
    recorder = Recorder(replace(ROOMY, refill_at=5))
    recorder.finish(request([1] * 4, 5))
    steps = [(call.function, call.start[0], call.total[0]) for call in recorder.calls]
    assert steps == [
        ("prefill", 0, 4),
        ("decode", 4, 5),
        ("prefill", 0, 6),
        ("decode", 6, 7),
        ("decode", 7, 8),
    ]


def test_a_row_that_could_never_fit_the_pool_is_refused():
    with pytest.raises(InputError, match="past the 32 tokens that the cache holds"):
        Recorder(replace(ROOMY, pages=2)).engine.add(request([1] * 30))


def test_a_failed_device_ends_every_generation_and_refuses_more(monkeypatch):
    def fail(_):
        raise ShardcError("device 0 failed")

    recorder = Recorder()
    monkeypatch.setattr(recorder, "_land", fail)
    with closing(Service(recorder.engine)) as service:
        for _ in range(2):
            with pytest.raises(ShardcError, match="device 0 failed"):
                list(service.pieces([Generation(request([1]), Options(), None, None)]))
