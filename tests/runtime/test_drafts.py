"""How drafts are found, and how many are taken, on stages that only keep tokens."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from sharding.runtime.engine.dropping import is_dropped
from sharding.runtime.engine.sampling import Sampling
from sharding.runtime.engine.sequence import Sequence
from sharding.runtime.engine.speculation.estimates import StepCost
from sharding.runtime.engine.speculation.ngram import NgramDrafter
from sharding.runtime.engine.speculation.speculator import Speculation
from tests.runtime.fake_stages import ROOMY, FakeStages, Oracle, logits_after, request


@pytest.mark.parametrize(
    ("prompt", "prediction", "token"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 2, 3], (), 4),  # the longest match, and not the latest
        ([3, 4, 3, 5, 3], (), 5),
        ([7, 7, 7], (), 7),
        ([1, 2, 3], (), None),
        ([1, 2, 1], (8, 9), 8),
        ([0xD800, 200_000, 0xD800], (), 200_000),
    ],
)
def test_ngram_guesses_what_followed_the_longest_match(prompt, prediction, token):
    (guess,) = NgramDrafter().guess([Sequence(request(prompt, prediction=prediction), 0)])
    assert (guess and guess.token) == token


def test_ngram_trusts_long_matches_in_the_prompt_and_doubts_disputed_ones():
    def chance(prompt, generated=()):
        return NgramDrafter().guess([Sequence(request(prompt, generated=generated), 0)])[0].chance

    copied, disputed = [1, 2, 3, 4, 5, 1, 2, 3, 4], [1, 2, 3, 4, 6, 7]
    assert chance(copied) > chance([9], copied) > chance([1, 5, 1]) > chance([1, 5, 1, 6, 1])
    assert chance(disputed + copied) < chance(copied) / 2


def drafts_per_token(right, rows=1, slope=0.15, **options):
    stages = FakeStages(speculation=Speculation(Oracle(right), slope=slope), **options)
    # These stages' own times say nothing.
    stages.engine._speculator.cost.note = lambda *_: None
    stages.finish(*(request([row + 1], 200) for row in range(rows)))
    return stages.engine.totals.drafted_tokens / (200 * rows), len(stages.steps), stages


def test_the_number_of_drafts_follows_their_acceptance_and_their_cost():
    assert drafts_per_token(1)[1] < 25
    assert drafts_per_token(0)[0] < 0.15
    alone, crowded = (drafts_per_token(0.5, rows)[0] for rows in (1, 8))
    assert alone > 0.6 > 2 * crowded
    assert drafts_per_token(0.5, 8, slope=0.005)[0] > alone


def test_one_requests_drafts_keep_all_stages_busy():
    *_, stages = drafts_per_token(1, depth=2)
    assert np.mean([step.in_flight == 2 for step in stages.steps]) > 0.6


def test_later_drafts_are_dropped_once_earlier_ones_fail():
    plain, drafted = FakeStages(), FakeStages(depth=3, speculation=Speculation(Oracle(0.8), fixed=2))
    first, second = ([it.token for it in own.finish(request([1], 100))] for own in (plain, drafted))
    assert first == second
    is_wrong = [list(step.tokens[:1]) != [1, *first][step.start[0] :][:1] for step in drafted.steps]
    dropped = [is_dropped(vars(step)) for step in drafted.steps]
    assert sum(is_wrong) > 3
    assert all(own for own, wrong in zip(dropped, is_wrong, strict=True) if wrong)


@pytest.mark.parametrize("slope", [0.02, 0.4])
def test_the_cost_of_a_token_is_learnt_on_a_machine_whose_speed_drifts(slope):
    cost, random = StepCost(0.15), np.random.default_rng(0)
    for turn in range(300):
        tokens = int(random.integers(1, 9))
        cost.note(tokens, (1 + slope * (tokens - 1)) * (2 + np.sin(turn / 20)) * random.uniform(0.9, 1.1), 0)
    assert cost.slope == pytest.approx(slope, rel=0.3)


def test_sampling_keeps_its_distribution():
    """Of the second token where the first is the likeliest, which is also what the drafts always are."""
    stages = FakeStages(speculation=Speculation(Oracle(1), fixed=2))
    asked = [request([3], 3, Sampling(1, seed=seed)) for seed in range(3000)]
    answers = {it: [] for it in asked}
    for event in stages.finish(*asked):
        answers[event.request].append(event.token)
    first = int(logits_after([3]).argmax())
    counts = Counter(second for own, second, _ in answers.values() if own == first)
    weights = np.exp(logits_after([3, first]))
    expected = weights / weights.sum() * counts.total()
    assert 0 < stages.engine.totals.accepted_tokens < stages.engine.totals.drafted_tokens
    assert sum((counts[token] - it) ** 2 / it for token, it in enumerate(expected) if it > 1) < 45


@pytest.mark.parametrize("capacity", [ROOMY, replace(ROOMY, has_slots=True, snapshots=8)])
def test_the_prefix_cache_has_an_answer_and_none_of_its_rejected_drafts(capacity):
    stages, prompt = FakeStages(capacity, speculation=Speculation(Oracle(0.6), fixed=5)), [4] * 100
    answer = [event.token for event in stages.finish(request(prompt, 100))]
    (event,) = stages.finish(request(prompt + answer, 1))
    assert event.token == logits_after(prompt + answer).argmax()
    assert event.reused >= (80 if capacity.has_slots else 192)
