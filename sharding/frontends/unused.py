"""The tensors that a checkpoint stores and its model does not read."""

import re
from collections.abc import Collection, Iterable, Iterator

from sharding.errors import InputError
from sharding.ir.outline import Outline
from sharding.plan.matching import generalise
from sharding.theta import Theta
from sharding.theta.grouping import spare_bias_of

SHOWN = 3  # kinds of key in the warning
# Tables that a model computes, and scales for activations or a cache, which shardc keeps unquantized.
_WITHOUT_EFFECT = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|rope\.freqs|position_ids|token_type_ids|num_batches_tracked"
    r"|(attn|attention)\.(bias|masked_bias|causal_mask)|embed_positions(\._float_tensor)?"
    r"|(q|k|v|kv|prob)_(scale|zero_point)|(k|v)_proj\.(k|v)_bias|weight_zero_point"
    r"|(\w+_)?(input|output|activation)_(global_)?(scale|zero_point)(_ub)?)$"
)
_HINT = (
    "the weights are of another architecture than config.json names, or config.json lacks the setting "
    "that declares them"
)


def check_layers(outline: Outline, theta: Theta, optional: Collection[str] = ()) -> None:
    """Refuse a tensor inside a layer that runs, unless the model itself knows it as `optional`."""
    layers = {
        key[: key.index(mark) + len(mark)]
        for weight in outline.weights
        if weight.layer is not None
        and (mark := f".{outline.number_in_part(weight.layer)}.") in (key := weight.keys[0])
    }
    suspects = [key for key in outline.unused if key not in optional and not _WITHOUT_EFFECT.search(key)]
    spare = {spare_bias_of(tensor) for tensor in theta.values()} if suspects else ()
    for key in suspects:
        if key.startswith(tuple(layers)) and key not in spare:
            message = (
                f"the checkpoint has `{key}`, which would change the result, but the model has no such weight"
            )
            raise InputError(message, hint=_HINT)
    check_biases(suspects, {key for weight in outline.weights for key in weight.keys}, theta)


def check_biases(unused: Iterable[str], read: Collection[str], theta: Theta) -> None:
    for key in dropped_biases(unused, read, theta):
        message = (
            f"the checkpoint has the bias `{key}`, which would change the result, but the model has none"
        )
        raise InputError(message, hint=_HINT)


def dropped_biases(unused: Iterable[str], read: Collection[str], theta: Theta) -> Iterator[str]:
    for key in unused:
        weight = f"{key.removesuffix('.bias')}.weight"
        if key.endswith(".bias") and weight in read and key != spare_bias_of(theta[weight]):
            yield key


def warning(outline: Outline) -> tuple[str, ...]:
    """One line for all that the notes do not name already."""
    named = " ".join(outline.notes)
    keys = [key for key in outline.unused if not any(f"`{word}`" in named for word in key.split(".")[:2])]
    if not keys:
        return ()
    kinds = list(dict.fromkeys(map(generalise, keys)))
    shown = ", ".join(f"`{kind}`" for kind in kinds[:SHOWN]) + " and others" * (len(kinds) > SHOWN)
    return (f"the model does not read {len(keys):,} stored tensor{'s' * (len(keys) > 1)}: {shown}",)
