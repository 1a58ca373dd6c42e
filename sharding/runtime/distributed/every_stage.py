"""`verify` needs every stage's results, where other calls bring back only the last one's."""

import numpy as np

from sharding.runtime.device.loaded import Values

_PREFIX = "every stage "  # no model's input or result has a space in its name
ASKING: Values = {_PREFIX: np.zeros(1, np.int32)}  # added to a call's inputs


def with_earlier_results(stage: int, given: Values, results: Values) -> Values:
    """If the call asks for that, a stage hands on its results under its own number too, and those before."""
    if _PREFIX not in given:
        return results
    earlier = {name: it for name, it in given.items() if name.startswith(_PREFIX)}
    return {**results, **earlier, **{name_in_stage(stage, name): it for name, it in results.items()}}


def name_in_stage(stage: int, name: str) -> str:
    return f"{_PREFIX}{stage} {name}"
