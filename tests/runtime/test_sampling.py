import numpy as np
import pytest

from sharding.errors import InputError
from sharding.runtime.engine.sampling import Sampling

SHARES = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = np.log(SHARES).astype(np.float32) + 7


def draws(sampling, row=0, count=3000):
    choose = sampling.chooser(row)
    return [choose(LOGITS) for _ in range(count)]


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
    found = np.bincount(draws(Sampling.asked(temperature, top_p, seed=0)), minlength=4) / 3000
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
