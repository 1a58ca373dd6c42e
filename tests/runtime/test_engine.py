"""Which steps requests become, seen by stages that only keep the tokens that they are given."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from sharding.errors import InputError, ShardcError
from sharding.ir.encoder import Encoder
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.encoder_inputs import PromptImage, text_input
from sharding.runtime.engine.generation import Generation, Options
from sharding.runtime.engine.request import Search
from sharding.runtime.engine.sampling import Sampler, Sampling, log_softmax
from sharding.runtime.engine.sequence import Sequence, Span
from sharding.runtime.engine.service import Service
from sharding.runtime.engine.speculation.draft_model import DraftModel
from sharding.runtime.engine.speculation.ngram import NgramDrafter
from sharding.runtime.engine.speculation.speculator import Speculation
from tests.runtime.fake_stages import POISON, ROOMY, VOCABULARY, FakeStages, Oracle, logits_after, request

HYBRID = replace(ROOMY, has_slots=True, snapshots=8)
WINDOWED = replace(ROOMY, window=40, snapshots=8)
every_kind = pytest.mark.parametrize(
    "capacity", [ROOMY, HYBRID, WINDOWED], ids=["dense", "hybrid", "windowed"]
)


def alone(asked, sampling, refill_at):
    """Each event's token and log-probability, with no engine. NaN ends them with None."""
    tokens, found, sampler = list(asked.prompt), [], Sampler(sampling, asked.prompt)
    for length in range(
        1 if asked.scores_prompt else len(tokens), len(tokens) + max(asked.max_new_tokens, 1)
    ):
        logits = logits_after(tokens[:length], len(tokens) > (refill_at or len(tokens)))
        if np.isnan(logits).any():
            return [*found, None]
        if length == len(tokens):
            if not asked.max_new_tokens:
                break
            tokens.append(sampler.choose(logits))
            sampler.accept(tokens[-1])
        found.append((tokens[length], round(float(log_softmax(logits)[tokens[length]]), 3)))
        if length >= len(asked.prompt) and tokens[-1] in asked.ends:
            break
    return found


def searched(asked, refill_at):
    """Beam search without end tokens."""
    beams = [(0.0, list(asked.prompt))]
    for _ in range(asked.max_new_tokens):
        longer = [
            (score + float(logprob), [*tokens, token])
            for score, tokens in beams
            for token, logprob in enumerate(
                log_softmax(logits_after(tokens, len(tokens) > (refill_at or 9999)))
            )
        ]
        beams = sorted(longer, reverse=True)[: asked.search.beams]
    return beams[0][0]


def random_request(random, capacity, openings):
    length = random.integers(1, min(capacity.longest, random.choice([40, 400])))
    own = random.integers(POISON, size=random.integers(min(length, 20))).tolist()
    prompt = openings[random.integers(2)][: length - len(own)] + own
    new, kind = random.integers(min(capacity.longest - length, 40) + 1), random.random()
    if kind < 0.15 and new:
        return request(prompt, min(new, 20), search=Search(random.integers(2, 5)), logprobs=0), None
    if kind < 0.2:
        prompt[random.integers(length)] = POISON
    sampling = Sampling(
        random.choice([0, 0.8]), 0.9, seed=int(length), presence_penalty=random.choice([0, 0, 1])
    )
    options = {"ends": range(random.integers(2)), "scores_prompt": random.random() < 0.15, "logprobs": 0}
    return request(prompt, new, sampling, **options), sampling


@settings(derandomize=True, max_examples=50, deadline=None, phases=[Phase.generate])
@given(
    seed=st.integers(0, 2**32),
    depth=st.integers(1, 4),
    batch=st.integers(1, 8),
    pages=st.integers(2, 80),
    step=st.sampled_from([5, 100, 256, 2048]),
    snapshots=st.integers(0, 3),
    refill_at=st.none() | st.integers(1, 60),
    has_slots=st.booleans(),
    window=st.sampled_from([0, 1, 16, 37]),
    drafter=st.sampled_from([None, "ngram", "oracle", "model"]),
    fixed=st.sampled_from([None, 1, 6]),
)
def test_sequences_that_join_leave_share_fork_and_wait_go_on_as_they_would_alone(
    seed, depth, drafter, fixed, **sizes
):
    capacity = Capacity(context=420, vocabulary=VOCABULARY, outputs=32, **sizes)
    smaller = FakeStages(replace(capacity, context=300, has_slots=bool(seed % 2), snapshots=2))
    model = DraftModel(smaller, smaller.capacity, VOCABULARY)
    drafters = {"ngram": NgramDrafter(), "oracle": Oracle(0.8), "model": model}
    speculation = drafter and Speculation(drafters[drafter], fixed)
    random, stages = np.random.default_rng(seed), FakeStages(capacity, depth, speculation=speculation)
    openings, engine = random.integers(POISON, size=(2, 420)).tolist(), stages.engine
    found, samplings, cancelled, finished, idle = {}, {}, set(), set(), 0
    while len(found) < 16 or engine.is_busy:
        while len(found) < 16 and random.random() < 0.4:
            asked, samplings[asked] = random_request(random, capacity, openings)
            engine.add(asked)
            found[asked] = []
        if found and random.random() < 0.02:
            engine.cancel(leaving := list(found)[random.integers(len(found))])
            cancelled.add(leaving)
        idle = 0 if (events := engine.step()) else idle + 1
        assert idle < 20_000
        for event in events:
            assert event.request not in cancelled | finished
            if event.error or event.score:
                assert not event.error or "are not finite" in str(event.error)
                found[event.request].append(event.score and (event.token, round(event.score.logprob, 3)))
            if event.finish or event.error:
                finished.add(event.request)
    assert cancelled | finished == set(found)
    for asked, events in found.items():
        if not asked.search:
            wanted = alone(asked, samplings[asked], capacity.refill_at)
            assert events == (wanted if asked in finished else wanted[: len(events)])
        elif asked in finished:
            assert sum(it for _, it in events) == pytest.approx(searched(asked, capacity.refill_at), abs=0.02)
    stages.assert_all_free()
    assert all(it.pool.free == it.pool.size for it in model.state.managers)


@pytest.mark.parametrize("prompts", [[[n] for n in range(6)], [[5] * 1000], [[n] * 128 for n in range(8)]])
def test_groups_of_rows_and_chunks_keep_every_stage_busy(prompts):
    stages = FakeStages(depth=3, prompts_first=True)
    stages.finish(*(request(prompt, 40 if prompts[1:] else 1) for prompt in prompts))
    assert np.mean([step.in_flight in (3, 4) for step in stages.steps]) > 0.85


def test_chunks_keep_their_length_while_the_first_of_several_prompts_finish():
    stages = FakeStages(depth=2)
    stages.finish(*(request([n] * 128, 1) for n in range(8)))
    stages.finish(request([9] * 128, 1))
    assert [len(step.tokens) for step in stages.steps] == [128] * 8 + [64] * 2


def test_a_chunk_grows_to_end_a_prompt_but_not_past_the_step():
    stages, tight = FakeStages(depth=2), FakeStages(replace(ROOMY, step=128), depth=2)
    for each in (stages, tight):
        each.finish(*(request([n] * 131, 1) for n in range(8)))
    assert [len(step.tokens) for step in stages.steps] == [131] * 8
    assert [len(step.tokens) for step in tight.steps] == [128] * 8 + [24]


@pytest.mark.parametrize(("depth", "is_decoding", "most"), [(1, False, 1), (2, False, 3), (2, True, 2)])
def test_a_pipeline_has_a_spare_chunk_in_flight_unless_a_row_decodes(depth, is_decoding, most):
    stages = FakeStages(depth=depth)
    if is_decoding:
        stages.engine.add(request([1], 50))
        stages.engine.step()
    stages.finish(request([2] * 1500, 1))
    assert max(step.in_flight for step in stages.steps) == most


def test_a_long_prompt_holds_up_neither_a_running_row_nor_a_short_prompt():
    stages = FakeStages()
    stages.engine.add(request([1], 50))
    stages.engine.step()
    long, short = request([2] * 2000), request([3] * 20)
    order = [event.request for event in stages.finish(long, short)]
    assert order.index(short) < 6 < order.index(long)
    assert [step.start[0] for step in stages.steps] == list(range(50))
    assert [len(step.tokens) for step in stages.steps].count(ROOMY.step) == 7


def test_a_chunk_wants_no_output_unless_its_prompt_is_scored():
    plain, scored = FakeStages(), FakeStages()
    plain.finish(request([2] * 600, 1))
    scored.finish(request([2] * 400, 1, scores_prompt=True))
    assert [len(step.wanted) for step in plain.steps] == [0, 0, 1]
    assert [(len(step.tokens), len(step.wanted)) for step in scored.steps] == [(64, 64)] * 6 + [(16, 16)]


def test_only_a_row_that_needs_whole_logits_gets_them():
    stages = FakeStages()
    samplings = [Sampling(1, 0.9, 40, 0.1), Sampling(repetition_penalty=1.1), Sampling()]
    stages.finish(*(request([n], 3, sampling, logprobs=5) for n, sampling in enumerate(samplings)))
    assert [list(step.kept) for step in stages.steps] == [[1]] * 3


def test_the_next_step_is_under_way_before_the_last_ones_tokens_are_handed_out():
    stages = FakeStages()
    stages.engine.add(request([1], 5))
    assert [(len(stages.engine.step()), stages.in_flight) for _ in range(5)] == [(1, 1)] * 4 + [(1, 0)]


@every_kind
@pytest.mark.parametrize("together", [False, True])
def test_an_equal_start_is_computed_once(capacity, together):
    stages, requests = FakeStages(capacity), [request([7] * 104 + [n], 1) for n in range(3)]
    events = stages.finish(*requests) if together else [stages.finish(it)[0] for it in requests]
    assert [event.reused for event in events] == [0, 96, 96]
    assert stages.computed == 105 + 9 + 9


@every_kind
@pytest.mark.parametrize(("is_respelled", "reused"), [(False, 1488), (True, 1184)])
def test_a_second_turn_goes_on_from_the_answer_or_from_the_question(capacity, is_respelled, reused):
    stages, question = FakeStages(replace(capacity, batch=1, snapshots=2)), [n % 19 for n in range(1200)]
    answer = [event.token for event in stages.finish(request(question, 300))]
    history = [*question[:-5], 20] if is_respelled else question + answer
    assert stages.finish(request([*history, 1, 2, 3], 1))[0].reused == reused


@every_kind
def test_a_snapshot_is_made_where_two_prompts_have_parted(capacity):
    stages, system = FakeStages(replace(capacity, batch=2)), [n % 19 for n in range(700)]
    events = [stages.finish(request(system + [n] * 900, 1))[0] for n in range(3)]
    assert [event.reused for event in events] == [0, 512 if capacity.has_slots else 688, 688]


@every_kind
def test_beams_compute_no_token_twice(capacity):
    stages = FakeStages(capacity)
    stages.finish(request([1, 2, 3], 30, search=Search(4)))
    assert stages.computed == 3 + 4 * 29


@every_kind
def test_a_nan_costs_the_other_rows_nothing(capacity):
    stages = FakeStages(capacity)
    good, bad = request([1] * 100, 20), request([2] * 80 + [POISON] * 20, 20)
    events = stages.finish(good, bad)
    assert [event.request for event in events if event.error] == [bad]
    assert stages.computed == 119 + 100
    assert [stages.finish(request(it.prompt[:99], 1))[0].reused > 0 for it in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("capacity", "length", "left"), [(ROOMY, 30, 30), (WINDOWED, 97, 97), (WINDOWED, 30, 0), (HYBRID, 97, 0)]
)
def test_state_is_cut_back_where_it_can_be_and_else_dropped(capacity, length, left):
    stages, sequence = FakeStages(capacity), Sequence(request([1] * 100), 0)
    state = stages.engine.state
    assert state.reserve(sequence, 100)
    state.advance(Span(sequence, 0, 100))
    state.truncate(sequence, length)
    assert sequence.computed == left
    assert state.pages.pool.size - state.pages.pool.free == -(-left // 16)
    state.release(sequence)
    stages.assert_all_free()


@pytest.mark.parametrize("takes", ["text", "image"])
def test_rows_go_on_while_a_newcomers_input_is_encoded(takes):
    stages = FakeStages(replace(ROOMY, encoder=Encoder(takes, 1), feature_width=1))

    def asking(token):
        source = text_input([token] * 3)
        given = {"source": source} if takes == "text" else {"images": [PromptImage(source, np.arange(2))]}
        stages.engine.add(asked := request([token] * 3, 30, **given))
        return asked

    def encoded(future):
        future.set_result({"features": np.zeros((2, 1))})

    first = asking(1)
    stages.engine.scheduler.next_spans()
    encoded(stages.encodings[0])
    second = asking(2)
    assert [event.request for _ in range(20) for event in stages.engine.step()] == [first] * 20
    encoded(stages.encodings[1])
    assert [event.request for event in stages.finish()].count(second) == 30


def test_a_steps_shapes_seldom_change_and_never_with_the_context():
    short, long = FakeStages(replace(ROOMY, context=1024)), FakeStages()
    for stages in (short, long):
        stages.finish(request([1] * 20, 1000))
    assert [step.page_table.shape for step in short.steps] == [step.page_table.shape for step in long.steps]
    assert len({step.page_table.shape for step in long.steps}) == 4
    assert ROOMY.just_for([40]).pools == PoolSizes(pages=3, slots=1)


def test_a_row_is_prefilled_again_once_as_it_outgrows_refill_at():
    stages = FakeStages(replace(ROOMY, refill_at=5))
    stages.finish(request([1] * 4, 5))
    assert [(step.start[0], step.total[0]) for step in stages.steps] == [
        (0, 4),
        (4, 5),
        (0, 6),
        (6, 7),
        (7, 8),
    ]


def test_a_row_that_could_never_fit_the_pool_is_refused():
    with pytest.raises(InputError, match="past the 32 tokens that the cache holds"):
        FakeStages(replace(ROOMY, pages=2)).engine.add(request([1] * 30))


def test_a_failed_device_ends_every_generation_and_refuses_more(monkeypatch):
    def fail(*_):
        raise ShardcError("device 0 failed")

    stages = FakeStages()
    monkeypatch.setattr(stages, "answer", fail)
    with closing(Service(stages.engine)) as service:
        for _ in range(2):
            with pytest.raises(ShardcError, match="device 0 failed"):
                list(service.pieces([Generation(request([1]), Options(), None, None)]))
