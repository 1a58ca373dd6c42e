"""What to say when a model's results are not finite."""

from collections.abc import Callable

import numpy as np

from sharding.bundle.manifest import Model
from sharding.errors import ShardcError
from sharding.runtime.device.loaded import Values


def non_finite_error(what: str, model: Model, inputs: Values | None = None) -> ShardcError:
    """`what` is wrong; the error adds the likely cause."""
    if odd := next((name for name, it in (inputs or {}).items() if not np.isfinite(it).all()), None):
        return ShardcError(f"{what}: the input `{odd}` is not finite", hint="give finite inputs")
    if model.dtype == "float16":
        return ShardcError(
            f"{what}: activations have likely overflowed `dtype: float16`, which ends at 65504",
            hint="export with `dtype: bfloat16` or `dtype: float32`",
        )
    return ShardcError(
        f"{what}: a weight may be NaN or infinite, or an operation may have no value for these inputs",
        hint="check the checkpoint; `shardc verify` names the first stage that goes wrong",
    )


def check_results(model: Model, inputs: Values, results: Values, warn: Callable[[str], None]) -> None:
    """NaN is an error, except from a module of the user's own, which may mean it."""
    for name, array in results.items():
        if np.isfinite(array).all():
            continue
        if count := int(np.isnan(array).sum()):
            error = non_finite_error(f"{count} of the {array.size} values of `{name}` are NaN", model, inputs)
            if model.factory is None:
                raise error
        elif model.dtype == "float16":
            error = non_finite_error(f"`{name}` holds infinities", model, inputs)
        else:
            continue
        warn(f"{error.message}; {error.hint}")
