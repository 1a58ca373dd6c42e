"""Further cases of a test, for which `scripts/check-models` has the time."""

import pytest


def swept(*values, **options):
    return pytest.param(*values, marks=pytest.mark.sweep, **options)
