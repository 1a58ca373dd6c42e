"""Checks of a stored tensor against what a model needs, in the same words for every front end."""

from collections.abc import Iterable, Mapping, Sequence

from sharding.errors import InputError, did_you_mean
from sharding.theta import Lazy
from sharding.theta.casting import FLOATS
from sharding.theta.layout import Shape

SAME_MODEL = "check that config.json and the weights come from the same model"
_MAX_COMPARED = 2000  # keys; looking for a similar one is slow


def bind_names(theta: Mapping[str, Lazy], shapes: Mapping[str, Shape]) -> dict[str, Lazy]:
    """The tensors of a user's own module, whose state-dict keys are the checkpoint's."""
    advice = "the module's state-dict keys and shapes must be the checkpoint's, after any `model.rename`"
    for name, shape in shapes.items():
        if name not in theta:
            spare = [key for key in theta if key not in shapes]
            raise absent(name, shape, "the module", _to_rename(name, spare) or nearest(name, spare) or advice)
        check_shape(theta[name], shape, "the module", advice)
    return {name: theta[name] for name in shapes}


def _to_rename(name: str, keys: Iterable[str]) -> str | None:
    for key in keys:
        if key.endswith(f".{name}") or name.endswith(f".{key}"):
            old, new = (key.removesuffix(name), "") if len(key) > len(name) else ("", name.removesuffix(key))
            return (
                f'it has `{key}`; the prefixes differ, so put `rename: {{"{old}*": "{new}*"}}` under `model`'
            )
    return None


def check_is_float(tensor: Lazy) -> None:
    if tensor.quantization is None and tensor.dtype.name not in FLOATS:
        raise InputError(
            f"`{tensor.name}` is stored as {tensor.dtype}, with no quantization that shardc knows",
            hint="save it as float32, float16 or bfloat16, or restore `quantization_config` in config.json",
        )


def absent(key: str, shape: Shape, needer: str, hint: str) -> InputError:
    return InputError(
        f"the checkpoint has no `{key}`, which {needer} needs with shape {list(shape)}", hint=hint
    )


def check_shape(tensor: Lazy, shape: Shape, needer: str, hint: str) -> None:
    if tensor.shape != tuple(shape):
        message = (
            f"`{tensor.name}` is stored with shape {list(tensor.shape)}, but {needer} needs {list(shape)}"
        )
        raise InputError(message, hint=hint)


def renamed(name: str, keys: Iterable[str]) -> str | None:
    """A hint for a weight that is there, but under another prefix."""
    found = next((key for key in keys if key.endswith(f".{name}") or name.endswith(f".{key}")), None)
    return found and f"it has `{found}`; the prefixes differ"


def nearest(name: str, keys: Sequence[str]) -> str | None:
    return renamed(name, keys) or did_you_mean(name, keys[:_MAX_COMPARED])
