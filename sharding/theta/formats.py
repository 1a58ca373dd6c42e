"""The quantized formats as data: which keys make a weight, and how each part's numbers are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

# A whole stored element is `plain`, unless it is a narrow float or an `e8m0`, which is 2 ** (byte - 127).
Numbers = Literal["plain", "unsigned", "e4m3", "e5m2", "e2m1", "e8m0"]

ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Part:
    """One stored tensor of a weight: a matrix of numbers, of which several may share a word."""

    keys: tuple[str, ...]  # its spellings, in which `{module}` is `{weight}` without `.weight`
    dtypes: tuple[str, ...]
    numbers: Numbers = "plain"
    bits: int = 0  # of a number, where they share words
    fields: tuple[int, ...] = (0,)  # the place of each of a word's numbers, counted from its lowest bits
    along: int = COLUMNS  # the axis of the weight along which a word's numbers lie
    transposed: bool = False  # it is stored [columns, rows]
    lacks: int = 0  # what has to be added to a word before it is taken apart

    @property
    def per_word(self) -> int:
        return len(self.fields)


@dataclass(frozen=True)
class Format:
    parts: Mapping[str, Part]  # by role: values, scale, zero_point, groups and global_scale
    middle: int = 0  # the zero point where none is stored
    divides: bool = False  # by its global scale


_FLOATS = ("float32", "float16", "bfloat16")
_EXPONENTS = ("uint8", "float8_e8m0fnu")
BARE_SCALE = (
    "{module}.scale"  # DeepSeek's spelling, which beside a float weight is a parameter like any other
)
_SCALE = Part(
    ("{weight}_scale", "{weight}_scale_inv", "{weight}_weight_scale", "{module}.qscale_weight", BARE_SCALE),
    _FLOATS,
)
_FP4 = Part(("{weight}_packed", "{weight}"), ("uint8", "int8"), "e2m1", 4, (0, 1))
_FP4_SCALE = replace(_SCALE, dtypes=("float8_e4m3fn",), numbers="e4m3")


def _words(key: str, bits: int, along: int, transposed: bool = False) -> Part:
    return Part((key,), ("int32",), "unsigned", bits, tuple(range(32 // bits)), along, transposed)


def _float8(dtype: str, numbers: Numbers, scale: Part = _SCALE) -> Format:
    return Format({"values": Part(("{weight}",), (dtype,), numbers), "scale": scale})


def _compressed(bits: int) -> Format:
    parts = {
        "values": _words("{weight}_packed", bits, COLUMNS),
        "scale": _SCALE,
        "zero_point": _words("{weight}_zero_point", bits, ROWS),
        "groups": Part(("{weight}_g_idx",), ("int32",), transposed=True),
    }
    return Format(parts, middle=1 << bits - 1)


def _gptq(bits: int, version: int) -> Format:
    """Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows."""
    ones = sum(1 << at for at in range(0, 32, bits)) if version == 1 else 0
    return Format(
        {
            "values": _words("{module}.qweight", bits, COLUMNS, transposed=True),
            "scale": Part(("{module}.scales",), _FLOATS, transposed=True),
            "zero_point": replace(_words("{module}.qzeros", bits, ROWS, transposed=True), lacks=ones),
            "groups": Part(("{module}.g_idx",), ("int32",), transposed=True),
        }
    )


def _awq() -> Format:
    words = replace(_words("{module}.qweight", 4, ROWS, transposed=True), fields=(0, 4, 1, 5, 2, 6, 3, 7))
    scale = Part(("{module}.scales",), _FLOATS, transposed=True)
    return Format({"values": words, "scale": scale, "zero_point": replace(words, keys=("{module}.qzeros",))})


def _nvfp4(*global_scale: str, divides: bool) -> Format:
    parts = {"values": _FP4, "scale": _FP4_SCALE, "global_scale": Part(global_scale, ("float32",))}
    return Format(parts, divides=divides)


_EXPONENT_SCALE = replace(_SCALE, dtypes=_EXPONENTS, numbers="e8m0")
_STORED = {
    "float8_e4m3fn": _float8("float8_e4m3fn", "e4m3"),
    "float8_e5m2": _float8("float8_e5m2", "e5m2"),
    "float8_e4m3fn_e8m0": _float8("float8_e4m3fn", "e4m3", _EXPONENT_SCALE),
    "float8_e5m2_e8m0": _float8("float8_e5m2", "e5m2", _EXPONENT_SCALE),
    "int8": Format(
        {
            "values": Part(("{weight}",), ("int8",)),
            "scale": _SCALE,
            "zero_point": Part(("{weight}_zero_point",), ("int8",)),
        }
    ),
    "int8_packed": _compressed(8),
    "int4": _compressed(4),
    **{f"gptq{bits}": _gptq(bits, 1) for bits in (2, 4, 8)},
    **{f"gptq{bits}_v2": _gptq(bits, 2) for bits in (2, 4, 8)},
    "awq4": _awq(),
    "mxfp4": Format({"values": _FP4, "scale": _EXPONENT_SCALE}),
    # gpt-oss holds an expert as [inputs, outputs], but stores it as [outputs, blocks of inputs, 16 bytes].
    "mxfp4_blocks": Format(
        {
            "values": replace(_FP4, keys=("{weight}_blocks",), along=ROWS, transposed=True),
            "scale": replace(_EXPONENT_SCALE, keys=("{weight}_scales",), transposed=True),
        }
    ),
    "nvfp4": _nvfp4("{weight}_global_scale", divides=True),
    "nvfp4_modelopt": _nvfp4("{weight}_scale_2", "{weight}_weight_scale_2", divides=False),
}


def _transposed(format: Format) -> Format:
    """The same bytes, for a weight that its model holds as [inputs, outputs]. No checkpoint has these."""
    parts = {role: replace(it, along=1 - it.along, transposed=True) for role, it in format.parts.items()}
    return replace(format, parts=parts)


TRANSPOSED = "_transposed"
FORMATS: Mapping[str, Format] = _STORED | {
    kind + TRANSPOSED: _transposed(_STORED[kind]) for kind in ("int8", "int4", "float8_e4m3fn")
}

_SPELLINGS = {key for it in FORMATS.values() for part in it.parts.values() for key in part.keys}
_ENDINGS = [(key[8:], ".weight" if key.startswith("{module}") else "") for key in _SPELLINGS]


def weights_named_by(key: str) -> set[str]:
    """Each weight that a tensor of this key could be a part of, itself included."""
    return {key.removesuffix(ending) + leaf for ending, leaf in _ENDINGS if key.endswith(ending)}
