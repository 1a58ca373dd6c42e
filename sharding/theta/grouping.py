"""From stored tensors to weights: each quantized weight's parts become one entry."""

import math
import re
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from sharding.errors import InputError
from sharding.theta.checkpoint import Checkpoint
from sharding.theta.dense import Tensor
from sharding.theta.layout import DType, Shape
from sharding.theta.quantization import Kind, Quantization
from sharding.theta.quantized import Quantized
from sharding.theta.schemes import SUPPORTED_HINT, Scheme

_FLOAT8: dict[DType, Kind] = {
    np.dtype(ml_dtypes.float8_e4m3fn): "float8_e4m3fn",
    np.dtype(ml_dtypes.float8_e5m2): "float8_e5m2",
}
_SCALE_DTYPES = {np.dtype(kind) for kind in (np.float32, np.float16, ml_dtypes.bfloat16)}
_SCALES = ("_scale", "_scale_inv")
_FOREIGN = {
    ".weight_g_idx": "activation-order (g_idx)",
    ".weight_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
}


def group_parts(stored: Mapping[str, Tensor], checkpoint: Checkpoint) -> Mapping[str, Tensor | Quantized]:
    if not checkpoint.schemes and "model_type" not in checkpoint.config:
        return stored  # a user's own module, whose tensors mean what its code says
    _refuse_foreign(stored, checkpoint)
    entries: dict[str, Tensor | Quantized] = {}
    absorbed: set[str] = set()
    for key, tensor in stored.items():
        name = key.removesuffix("_packed")
        if f".{name}".endswith(".weight") and _is_quantized(name, tensor, stored, checkpoint):
            entries[name] = weight = _quantized(name, tensor, stored, checkpoint)
            absorbed.update((*(part.name for _, part in weight.members), f"{name}_shape"))
            absorbed.discard(name)
        elif checkpoint.schemes and tensor.dtype in _FLOAT8 and not key.endswith((*_SCALES, "_zero_point")):
            raise _refusal(checkpoint, f"`{key}` is {tensor.dtype}, but is not a `weight` with a scale")
        else:
            entries[key] = tensor
    return {key: entry for key, entry in entries.items() if key not in absorbed}


def _refuse_foreign(stored: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
    endings = tuple(_FOREIGN)
    for key in stored:
        if key.endswith(endings):
            scheme = next(scheme for ending, scheme in _FOREIGN.items() if key.endswith(ending))
            raise _refusal(checkpoint, f"`{key}` belongs to {scheme} quantization, which is not supported")


def _is_quantized(name: str, values: Tensor, stored: Mapping[str, Tensor], checkpoint: Checkpoint) -> bool:
    narrow = values.name != name or values.dtype.itemsize == 1
    scaled = f"{name}_scale" in stored or f"{name}_scale_inv" in stored
    if checkpoint.schemes:
        return narrow or scaled
    if narrow and scaled:
        raise InputError(
            f"`{values.name}` of {checkpoint.location} is {values.dtype} with a scale, "
            "but config.json declares no quantized weights",
            hint="restore the `quantization_config` that the checkpoint was saved with",
        )
    return False


def _quantized(name: str, values: Tensor, stored: Mapping[str, Tensor], checkpoint: Checkpoint) -> Quantized:
    scales = [stored[name + ending] for ending in _SCALES if name + ending in stored]
    if len(scales) != 1:
        raise _refusal(checkpoint, f"`{values.name}` needs one of `{name}_scale` and `{name}_scale_inv`")
    if values.name != name and name in stored:
        raise _refusal(checkpoint, f"both `{name}` and `{values.name}` are stored")
    scale, zero_point = scales[0], stored.get(f"{name}_zero_point")
    readings = [
        (scheme, weight)
        for scheme in checkpoint.schemes
        if (weight := _read_as(scheme, name, values, scale, zero_point))
    ]
    if len(readings) > 1:
        closeness = [_closeness(scheme, name.removesuffix(".weight")) for scheme, _ in readings]
        readings = [each for each, close in zip(readings, closeness, strict=True) if close == max(closeness)]
    if readings and all(weight == readings[0][1] for _, weight in readings[1:]):
        return readings[0][1]
    parts = ", ".join(f"`{p.name}` {p.dtype}{list(p.shape)}" for p in (values, scale, zero_point) if p)
    how_many = "more than one" if readings else "none"
    raise _refusal(checkpoint, f"{how_many} of config.json's quantization schemes describes {parts}")


def _read_as(
    scheme: Scheme, name: str, values: Tensor, scale: Tensor, zero_point: Tensor | None
) -> Quantized | None:
    """The weight that the parts are under this scheme, if their dtypes and shapes allow it."""
    kind = _kind(scheme, values, packed=values.name != name)
    if kind is None or len(values.shape) != 2 or scale.dtype not in _SCALE_DTYPES:
        return None
    declared = Quantization(kind, scheme.block)
    shape = values.shape[0], _columns(values.shape[1], declared)
    rows, columns = declared.grid(shape)
    if not _is_grid(scale.shape, rows, columns):
        return None
    members = [("values", values), ("scale", scale)]
    if not scheme.symmetric:
        words = math.ceil(rows / declared.per_word)
        if (
            not zero_point
            or zero_point.dtype != values.dtype
            or not _is_grid(zero_point.shape, words, columns)
        ):
            return None
        members.append(("zero_point", zero_point))
    # A lone block is the whole dimension, which may then be cut anywhere.
    block = (scheme.block[0] if rows > 1 else 0, scheme.block[1] if columns > 1 else 0)
    return Quantized(name, shape, values.dtype, Quantization(kind, block), tuple(members))


def _kind(scheme: Scheme, values: Tensor, packed: bool) -> Kind | None:
    if scheme.family == "float8":
        return None if packed else _FLOAT8.get(values.dtype)
    needed = (False, "int8") if scheme.family == "int8" else (True, "int32")
    return scheme.family if (packed, values.dtype.name) == needed else None


def _columns(words: int, declared: Quantization) -> int:
    """`weight_shape` is data, not header, so only whole groups tell that a row's last word is padded."""
    most, group = words * declared.per_word, declared.block[1]
    in_groups = most // group * group if group else most
    return in_groups if most - in_groups < declared.per_word else most


def _is_grid(shape: Shape, rows: int, columns: int) -> bool:
    return shape == (rows, columns) or (columns == 1 and len(shape) < 2 and math.prod(shape) == rows)


def _closeness(scheme: Scheme, module: str) -> int:
    """As in compressed-tensors, a module's own name beats a pattern, which beats a class name."""
    if module in scheme.targets:
        return 3
    for target in scheme.targets:
        try:
            if target.startswith("re:") and re.match(target.removeprefix("re:"), module):
                return 2
        except re.error as error:
            raise InputError(
                f"the quantization target `{target}` in config.json is not a pattern: {error}"
            ) from None
    return int(any(target.isidentifier() and target[0].isupper() for target in scheme.targets))


def _refusal(checkpoint: Checkpoint, fact: str) -> InputError:
    at = checkpoint.config_position("quantization_config")
    return InputError(f"{checkpoint.location}: {fact}", at=at, hint=SUPPORTED_HINT)
