"""From stored tensors to weights: each quantized weight's parts become one entry."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache

import numpy as np

from sharding.errors import InputError
from sharding.theta.checkpoint import Checkpoint
from sharding.theta.dense import Dense, Tensor
from sharding.theta.formats import BARE_SCALE, COLUMNS, FORMATS
from sharding.theta.layout import DType, Shape
from sharding.theta.lazy import Lazy
from sharding.theta.quantization import Quantization
from sharding.theta.quantized import Quantized, stack_dense
from sharding.theta.schemes import SUPPORTED_HINT, Scheme

Stored = Mapping[str, Tensor]

_FOREIGN = {
    **dict.fromkeys([".weight.absmax", ".SCB"], "bitsandbytes"),
    **dict.fromkeys([".q_weight", ".trellis"], "ExLlama"),
    ".W_q": "HQQ",
    ".codebooks": "AQLM",
    ".weight._data": "quanto",
    ".pre_quant_scale": "ModelOpt's AWQ",
}
# How a weight's values are named, and what stands in place of that ending in its own name.
_VALUES = {".qweight": ".weight", "weight_packed": "weight", "_blocks": ""}


def _spellings(*roles: str) -> tuple[str, ...]:
    parts = (it.parts[role] for it in FORMATS.values() for role in roles if role in it.parts)
    return tuple(dict.fromkeys(key for part in parts for key in part.keys))


_SCALES, _GROUPS = _spellings("scale"), _spellings("groups")
_BESIDE = _spellings("scale", "zero_point", "groups", "global_scale")
_ENDINGS_BESIDE = tuple(key.partition("}")[2] for key in _BESIDE)


def group_parts(stored: Stored, checkpoint: Checkpoint) -> Mapping[str, Tensor | Quantized]:
    if not checkpoint.schemes and "model_type" not in checkpoint.config:
        return stored  # a user's own module, whose tensors mean what its code says
    leaves = {f".{key.rpartition('.')[2]}" for key in stored}

    def in_use(spellings: Collection[str]) -> tuple[str, ...]:
        """Looking for every format's keys beside each of 50,000 experts would take a second."""
        return tuple(it for it in spellings if any(own.endswith(it.partition("}")[2]) for own in leaves))

    entries: dict[str, Tensor | Quantized] = {}
    absorbed: set[str] = set()
    foreign, scales, beside = tuple(_FOREIGN), in_use(_SCALES), in_use(_BESIDE)
    plain_scales = tuple(it for it in scales if it != BARE_SCALE)
    listed, stored = stored, {**_scales_of_shards(stored), **stored}
    for key, tensor in listed.items():
        if key.endswith(foreign):
            method = next(method for ending, method in _FOREIGN.items() if key.endswith(ending))
            raise _refusal(checkpoint, f"`{key}` belongs to {method} quantization, which is not supported")
        if key.endswith(_ENDINGS_BESIDE):
            entries[key] = tensor
            continue
        name = _weight_name(tensor)
        scale_count = len(_found(scales if tensor.dtype.itemsize == 1 else plain_scales, name, stored))
        if not _is_quantized(name, tensor, bool(scale_count), checkpoint):
            entries[key] = tensor
            continue
        if scale_count != 1:
            wanted = f"`{name}_scale` and `{name}_scale_inv`" if key == name else "its format's scales"
            raise _refusal(checkpoint, f"`{key}` needs one of {wanted}")
        if key != name and name in stored:
            raise _refusal(checkpoint, f"both `{name}` and `{key}` are stored")
        entries[name] = weight = _quantized(name, tensor, _found(beside, name, stored), checkpoint)
        absorbed.update([part.name for _, part in weight.members[1:]], [f"{name}_shape"])
        if "groups" in weight.quantization.format.parts:
            absorbed.update(_found(_GROUPS, name, stored))
    return {key: entry for key, entry in entries.items() if key not in absorbed}


def _scales_of_shards(stored: Stored) -> Stored:
    """A table that is stored in shards has one scale for them all."""
    scales = {key: f"{key.rpartition('.shard_')[0]}.weight_scale" for key in stored if ".shard_" in key}
    return {f"{key}_scale": stored[it] for key, it in scales.items() if it in stored}


def spare_bias_of(weight: Lazy) -> str | None:
    """AutoGPTQ stored a bias of zeros for a layer that has none."""
    is_gptq = weight.quantization and weight.quantization.kind.startswith("gptq")
    return f"{weight.name.removesuffix('.weight')}.bias" if is_gptq else None


def check_left_out(
    weights: Sequence[Quantized], read: Collection[str], stored: Stored, checkpoint: Checkpoint
) -> None:
    """Headers cannot tell that a table of groups is in order, or that a bias is zero, as was assumed."""
    tables = {key: it for it in weights for key in _found(_GROUPS, it.name, stored) if key not in read}
    biases = [key for it in weights if (key := spare_bias_of(it)) and key in stored and key not in read]
    if tables or biases:
        checkpoint.fetch([*tables, *biases])
    for key, weight in tables.items():
        table, columns = stored[key].read(), weight.shape[-1]
        plain = np.arange(columns) // (weight.quantization.block[1] or columns)
        if table.min(initial=0) >= 0 and not np.array_equal(table, plain):  # -1 stands for no order
            raise InputError(
                f"`{key}` of {checkpoint.location} reorders the columns, but no activation order is declared",
                hint="set `desc_act` to true in `quantization_config`, and export again",
            )
    for key in (it for it in biases if stored[it].read().any()):
        raise InputError(
            f"the bias `{key}` of {checkpoint.location} is not zero, but the model has none",
            hint="declare it in config.json, and export again",
        )


def _weight_name(values: Tensor) -> str:
    key = values.name
    if values.dtype.kind not in "iu":
        return key
    return next((key.removesuffix(it) + own for it, own in _VALUES.items() if key.endswith(it)), key)


def _found(spellings: tuple[str, ...], name: str, stored: Stored) -> dict[str, Tensor]:
    stem = name.removesuffix(".weight")
    return {key: stored[key] for it in _endings(spellings, name[len(stem) :]) if (key := stem + it) in stored}


@cache
def _endings(spellings: tuple[str, ...], leaf: str) -> list[str]:
    return [it.format(weight=leaf, module="") for it in spellings]


def _is_quantized(name: str, values: Tensor, scaled: bool, checkpoint: Checkpoint) -> bool:
    is_weight, narrow = f".{name}".endswith(".weight"), values.name != name or values.dtype.itemsize == 1
    if not (narrow or (is_weight and checkpoint.schemes)):
        return False
    if checkpoint.schemes:
        return scaled or (narrow and (is_weight or values.dtype.name.startswith("float8")))
    if scaled or values.name.endswith(".qweight"):
        raise InputError(
            f"`{values.name}` of {checkpoint.location} is {values.dtype} with a scale, "
            "but config.json declares no quantized weights",
            hint="restore the `quantization_config` that the checkpoint was saved with",
        )
    return False


def _quantized(name: str, values: Tensor, beside: Stored, checkpoint: Checkpoint) -> Quantized:
    tensors = {values.name: values, **beside}
    # Hundreds of experts in dozens of layers have only a few forms.
    stem = len(name.removesuffix(".weight"))
    forms = tuple((key[stem:], it.dtype, it.shape) for key, it in tensors.items())
    readings = _readings(checkpoint.schemes, name[stem:], forms)
    if readings[1:] and len({it[1:] for it in readings}) > 1:
        closeness = [_closeness(it[0], name[:stem]) for it in readings]
        readings = [each for each, close in zip(readings, closeness, strict=True) if close == max(closeness)]
    if len(readings) != 1 and len({it[1:] for it in readings}) != 1:
        parts = ", ".join(f"`{it.name}` {it.dtype}{list(it.shape)}" for it in tensors.values())
        how_many = "more than one" if readings else "none"
        raise _refusal(checkpoint, f"{how_many} of the declared quantization schemes describes {parts}")
    _, quantization, shape, endings = readings[0]
    members = tuple((role, _for_each_expert(tensors[name[:stem] + it], shape)) for role, it in endings)
    return Quantized(name, shape, values.dtype, quantization, members)


def _for_each_expert(part: Tensor, shape: Shape) -> Dense:
    is_shared = len(shape) == 3 and part.shape[:1] != shape[:1]
    return stack_dense([part] * shape[0], part.name) if is_shared else part


Reading = tuple[Scheme, Quantization, Shape, tuple[tuple[str, str], ...]]  # with each role's ending


@lru_cache(maxsize=1024)
def _readings(
    schemes: tuple[Scheme, ...], leaf: str, forms: tuple[tuple[str, DType, Shape], ...]
) -> list[Reading]:
    """What tensors of these endings, dtypes and shapes are under each scheme that allows them."""
    return [it for scheme in schemes for kind in scheme.kinds for it in _read_as(scheme, kind, leaf, forms)]


def _read_as(
    scheme: Scheme, kind: str, leaf: str, forms: tuple[tuple[str, DType, Shape], ...]
) -> Iterator[Reading]:
    unwanted = {"zero_point": scheme.symmetric, "groups": not scheme.reorders}
    found: dict[str, tuple[str, Shape]] = {}
    for role, part in FORMATS[kind].parts.items():
        endings = [key.format(weight=leaf, module="") for key in part.keys]
        fitting = [(it, shape) for it, dtype, shape in forms if it in endings and dtype.name in part.dtypes]
        if not unwanted.get(role):
            if not fitting:
                return
            found[role] = fitting[0]
    if "global_scale" not in found and any(it.endswith(("global_scale", "scale_2")) for it, _, _ in forms):
        return
    declared = Quantization(kind, scheme.block)
    shape = _expanded_shape(found["values"][1], declared)
    if len(shape) != 2 and (len(shape) != 3 or not scheme.stacks):
        return
    if all(
        _fits(own, declared.stored_shape(role, shape)) for role, (_, own) in found.items() if role != "values"
    ):
        *_, rows, columns = declared.grid(shape)
        # A lone block is the whole dimension, which may then be cut anywhere.
        block = (scheme.block[0] if rows > 1 else 0, scheme.block[1] if columns > 1 else 0)
        groups = columns if scheme.reorders and columns > 1 else 0
        endings_by_role = tuple((role, it) for role, (it, _) in found.items() if groups or role != "groups")
        yield scheme, Quantization(kind, block, groups), shape, endings_by_role


def _expanded_shape(stored: Shape, declared: Quantization) -> Shape:
    part = declared.format.parts["values"]
    if part.keys == ("{weight}_blocks",):
        stored = (*stored[:-2], stored[-2] * stored[-1]) if stored[2:] and stored[-1] == 16 else ()
    if len(stored) < 2:
        return ()
    sizes = list(stored[:-3:-1] if part.transposed else stored[-2:])
    sizes[part.along] *= part.per_word
    # `weight_shape` is data, not header, so only whole groups tell that a row's last word is padded.
    if (group := declared.block[1]) and part.along == COLUMNS and sizes[1] % group < part.per_word:
        sizes[1] -= sizes[1] % group
    return (*stored[:-2], *sizes)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """A part may lack its last dimensions of size 1, and all experts may share one number."""
    if math.prod(shape) == 1:
        return math.prod(wanted[-2:]) == 1
    return shape == wanted[: len(shape)] and math.prod(shape) == math.prod(wanted)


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
