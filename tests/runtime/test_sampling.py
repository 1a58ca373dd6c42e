import numpy as np
import pytest
import torch
import transformers

from sharding.errors import InputError
from sharding.runtime.engine.sampling import Sampler, Sampling

SHARES = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = np.log(SHARES).astype(np.float32) + 7


def draws(sampling, row=0, count=3000):
    return chosen(Sampler(sampling, [0], row), LOGITS, count)


def chosen(sampler, logits, count):
    tokens = []
    for _ in range(count):
        tokens.append(sampler.choose(logits))
        sampler.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (None, None, [0, 1, 0, 0]),
        (1, None, SHARES),
        (0.5, None, SHARES**2),
        (1e-320, None, [0, 1, 0, 0]),
        (None, 0.7, [0, 0.5, 0, 0.3]),
        (None, 0.9, [0, 0.5, 0.15, 0.3]),
        (None, 1e-9, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(temperature, top_p, weights):
    found = (
        np.bincount(draws(Sampling().but(temperature=temperature, top_p=top_p, seed=0)), minlength=4) / 3000
    )
    np.testing.assert_allclose(found, np.divide(weights, sum(weights)), atol=0.03)
    assert list(found > 0) == [weight > 0 for weight in weights]


def test_a_seed_repeats_and_rows_differ():
    first, again, other_row = (draws(Sampling(1.0, seed=5), row, 40) for row in (0, 0, 1))
    assert first == again != other_row


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}]
)
def test_nonsense_is_refused(options):
    with pytest.raises(InputError):
        Sampling(**options)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(5, 1, 0), (40, 0.6, 0), (1000, 0.9, 0.2), (1000, 1, 0)]
)
def test_a_large_vocabulary_is_cut_and_drawn_from_as_in_transformers(top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(0).standard_normal(700, np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.8),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    wanted = warpers(None, torch.tensor(logits)[None]).softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(0.8, top_p, top_k, min_p, seed=0), [0])
    found = np.bincount(chosen(sampler, logits, 3000), minlength=700) / 3000
    np.testing.assert_allclose(found, wanted, atol=0.03)
    assert not found[wanted == 0].any()
    assert found[wanted > 0.005].all()


def test_openais_penalties_count_only_new_tokens():
    logits = np.float32([3, 1.9, 0])
    presence, frequency = (
        Sampler(Sampling(**{f"{it}_penalty": 0.6}), [0, 0]) for it in ("presence", "frequency")
    )
    assert chosen(presence, logits, 4) == [0, 0, 0, 0]
    assert chosen(frequency, logits, 4) == [0, 0, 1, 0]
