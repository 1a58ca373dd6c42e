"""Functions of float32, right at zeros, infinities and NaN, from the few that IREE gets right."""

import math
from collections.abc import Callable

from sharding.compiler.mlir import Number, Register

_SIGN = -(2**31)
_LARGE = 2.0**12  # from here on, x * x + 1 rounds to x * x
_WHOLE_POWER_BITS = 8
# A turn in parts so short that their products with a count of turns are exact.
_TURN = (25 / 4, 17 / 512, math.tau - 25 / 4 - 17 / 512)
_FAR = 2.0**17  # the angle up to which that holds
# The binary digits of 1 / (2 pi), after a word of zeros.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def _bits(x: Register) -> Register:
    return x.cast("bitcast", "i32")


def _float(bits: Register) -> Register:
    return bits.cast("bitcast", "f32")


def size_of(x: Register) -> Register:
    return x.apply("math.absf") if x.is_float else x.max(x * -1)


def is_negative(x: Register) -> Register:
    """Also -0."""
    return (_bits(x) if x.is_float else x).compare("slt", 0)


def with_sign(x: Register, of: Register | Number) -> Register:
    return _float(_bits(size_of(x)) + (_bits(x.like(of)) & _SIGN))


def either(first: Register, second: Register) -> Register:
    return first.apply("arith.ori", second)


def floor(x: Register) -> Register:
    return x.apply("math.floor") if x.is_float else x


def _rounding(of_size: Callable[[Register], Register]) -> Callable[[Register], Register]:
    return lambda x: with_sign(of_size(size_of(x)), x) if x.is_float else x


def _nearest(size: Register) -> Register:
    below = floor(size)
    rest, is_odd = size - below, (floor(below * 0.5) * 2).compare("one", below)
    return (below + 1).where(either(rest.compare("ogt", 0.5), rest.compare("oeq", 0.5) & is_odd), below)


truncated, nearest = _rounding(floor), _rounding(_nearest)


def sqrt(x: Register) -> Register:
    return x.apply("math.sqrt")


def log(x: Register) -> Register:
    return x.apply("math.log")


def log1p(x: Register) -> Register:
    """Kahan's way: the rounding of 1 + x cancels."""
    more = x + 1
    result = (log(more) * (x / (more - 1))).where(x.compare("olt", math.inf), x)
    return x.where(more.compare("oeq", 1), result)


def expm1(x: Register) -> Register:
    series = x.like(1)
    for term in range(8, 1, -1):
        series = series * x * (1 / term) + 1
    return (series * x).where(size_of(x).compare("olt", 0.5), x.exp() - 1)


def _whole_power(x: Register, power: Register) -> Register:
    """By squaring, so that what float32 can hold comes out exactly."""
    count, result = size_of(power).min(2**_WHOLE_POWER_BITS).cast("fptosi", "i32"), x.like(1)
    for bit in range(_WHOLE_POWER_BITS):
        result, x = (result * x).where((count & 1 << bit).compare("ne", 0), result), x * x
    return (result.like(1) / result).where(power.compare("olt", 0), result)


def _logarithm(base: int) -> Callable[[Register], Register]:
    def compute(x: Register) -> Register:
        rough = log(x) * (1 / math.log(base))
        whole = nearest(rough)
        return whole.where(_whole_power(x.like(base), whole).compare("oeq", x), rough)

    return compute


log2, log10 = _logarithm(2), _logarithm(10)


def power(x: Register, exponent: Register | Number) -> Register:
    y, size = x.like(exponent), size_of(x)
    is_whole = floor(y).compare("oeq", y)
    result = sqrt(size).where(y.compare("oeq", 0.5), (y * log(size)).exp())
    result = _whole_power(size, y).where(is_whole & size_of(y).compare("olt", 2**_WHOLE_POWER_BITS), result)
    is_one = either(x.compare("oeq", 1), size.compare("oeq", 1) & y.compare("ord", y))
    result = x.like(1).where(is_one, result)
    result = with_sign(result, x).where(is_whole & floor(y * 0.5).compare("one", y * 0.5), result)
    is_imaginary = x.compare("olt", 0) & size.compare("olt", math.inf) & floor(y).compare("one", y)
    return x.like(math.nan).where(is_imaginary, result)


def cosh(x: Register) -> Register:
    root = (size_of(x) * 0.5).exp()  # e ** x overflows before half of it does
    return root * 0.5 * root + x.like(0.5) / root / root


def sinh(x: Register) -> Register:
    more = expm1(size_of(x))
    return with_sign(((more + more / (more + 1)) * 0.5).where(more.compare("olt", _LARGE**2), cosh(x)), x)


def asinh(x: Register) -> Register:
    size = size_of(x)
    small = log1p(size + size * size / (sqrt(size * size + 1) + 1))
    return with_sign(small.where(size.compare("olt", _LARGE), log(size) + math.log(2)), x)


def acosh(x: Register) -> Register:
    over = x - 1
    small = log1p(over + sqrt(over) * sqrt(x + 1))
    return small.where(x.compare("olt", _LARGE), log(x) + math.log(2))


def atanh(x: Register) -> Register:
    size = size_of(x)
    return with_sign(log1p(size * 2 / (x.like(1) - size)) * 0.5, x)


def atan2(y: Register, other: Register | Number) -> Register:
    x = y.like(other)
    rise, run = size_of(y), size_of(x)
    slope = y.like(1).where(rise.compare("oeq", run), rise.min(run) / rise.max(run))
    angle = slope.where(rise.max(run).compare("ogt", 0), 0).apply("math.atan")
    angle = (y.like(math.pi / 2) - angle).where(rise.compare("ogt", run), angle)
    angle = (y.like(math.pi) - angle).where(is_negative(x), angle)
    return with_sign(angle, y).where(x.compare("ord", y), math.nan)


def _other_side(x: Register) -> Register:
    return sqrt((x.like(1) - x) * (x + 1))


def asin(x: Register) -> Register:
    return atan2(x, _other_side(x))


def acos(x: Register) -> Register:
    return atan2(_other_side(x), x)


def _within_a_turn(angle: Register) -> Register:
    """IREE's own reduction loses the digits that far positions' rotary angles need."""
    near, turns = angle, floor(angle * (1 / math.tau) + 0.5)
    for part in _TURN:
        near -= turns * part
    return near.where(size_of(angle).compare("ult", _FAR), _far_within_a_turn(angle))


def _far_within_a_turn(angle: Register) -> Register:
    """Of mantissa * 2 ** exponent / (2 pi), only the 64 digits from the exponent on give no whole turns."""
    bits = _bits(size_of(angle))
    mantissa, first = (bits & 2**23 - 1) + 2**23, ((bits >> 23) - (150 - 32)).max(0)
    words = [bits.like(0)] * 3
    for index in range(len(_TURNS_PER_RADIAN) - 2):
        here = (first >> 5).compare("eq", index)
        signed = (it - 2**32 * (it >> 31) for it in _TURNS_PER_RADIAN[index:])
        words = [bits.like(new).where(here, old) for new, old in zip(signed, words, strict=False)]
    shift = first & 31
    high, low = ((words[it] << shift) + ((words[it + 1] >> 1) >> (bits.like(31) - shift)) for it in (0, 1))
    share = mantissa * high + ((mantissa >> 8) * (low >> 16) >> 8)
    return share.cast("sitofp", "f32") * with_sign(angle.like(math.tau / 2**32), angle) + angle * 0


def sin(x: Register) -> Register:
    return _within_a_turn(x).apply("math.sin").where(size_of(x).compare("ugt", 2.0**-12), x)


def cos(x: Register) -> Register:
    return _within_a_turn(x).apply("math.cos")


def sigmoid(x: Register) -> Register:
    return x.like(1) / ((x * -1).exp() + 1)


def gelu(x: Register, approximate: str) -> Register:
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("math.erf") + 1)
