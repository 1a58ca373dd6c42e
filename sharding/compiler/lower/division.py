"""Division with rounding, as torch means it. An integer divided by zero gives 0, where torch raises."""

from sharding.compiler.lower.float_functions import either, floor, truncated, with_sign
from sharding.compiler.mlir import Number, Register


def _toward_zero(x: Register, divisor: Register) -> Register:
    """A CPU traps on a divisor of 0, and on -1 for the lowest integer."""
    is_trivial = either(divisor.compare("eq", 0), divisor.compare("eq", -1))
    return (x * divisor).where(is_trivial, x.apply("arith.divsi", divisor.like(1).where(is_trivial, divisor)))


def fmod(x: Register, other: Register | Number) -> Register:
    divisor = x.like(other)
    if x.is_float:
        return x.apply("arith.remf", divisor)
    return (x - _toward_zero(x, divisor) * divisor).where(divisor.compare("ne", 0), 0)


def _overshoots(rest: Register, divisor: Register) -> Register:
    """Whether rounding toward zero went up."""
    less, differs = ("olt", "one") if rest.is_float else ("slt", "ne")
    return rest.compare(differs, 0) & rest.compare(less, 0).compare("ne", divisor.compare(less, 0))


def remainder(x: Register, other: Register | Number) -> Register:
    rest = fmod(x, other)
    return (rest + other).where(_overshoots(rest, x.like(other)), rest)


def divide(x: Register, other: Register | Number, rounding_mode: str | None) -> Register:
    divisor = x.like(other)
    if rounding_mode != "floor":
        return (
            _toward_zero(x, divisor)
            if not x.is_float
            else truncated(x / divisor)
            if rounding_mode
            else x / divisor
        )
    rest = fmod(x, divisor)
    whole = (x - rest) / divisor if x.is_float else _toward_zero(x, divisor)
    whole = (whole - 1).where(_overshoots(rest, divisor), whole)
    if not x.is_float:
        return whole
    below = floor(whole)
    result = (below + 1).where((whole - below).compare("ogt", 0.5), below)
    result = result.where(whole.compare("une", 0), with_sign(x.like(0), x / divisor))
    return result.where(divisor.compare("une", 0), x / divisor)
