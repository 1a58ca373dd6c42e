"""Amounts of memory as people write and read them."""

import re
from fractions import Fraction

from sharding.errors import InputError

_NUMBER = r"[0-9][0-9_]{0,24}(?:\.[0-9]{1,18})?(?:[eE]\+?[0-9]{1,2})?|\.[0-9]{1,18}"
MEMORY_PATTERN = rf"({_NUMBER})\s*(?:([kKmMgGtT])([iI])?)?[bB]?"
_PREFIXES = "kmgt"
_BINARY_UNITS = [("TiB", 1024**4), ("GiB", 1024**3), ("MiB", 1024**2), ("KiB", 1024)]
_DECIMAL_UNITS = [("TB", 1000**4), ("GB", 1000**3), ("MB", 1000**2), ("kB", 1000)]


def parse_memory(text: str) -> int | None:
    """The bytes in `24GiB`, `80 GB` or `8e10`; None if `text` is no positive amount."""
    found = re.fullmatch(MEMORY_PATTERN, text.strip())
    if not found:
        return None
    number, prefix, binary = found.groups()
    unit: int = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1
    return int(Fraction(number.replace("_", "")) * unit) or None


def parse_budgets(text: str) -> list[int]:
    """The sizes in a list such as `24GiB,8GiB`."""
    budgets = []
    for word in text.split(","):
        if (budget := parse_memory(word)) is None:
            hint = "write sizes such as 24GiB or 80GB, with commas between them"
            raise InputError(f"`{word.strip()}` in `{text}` is not an amount of memory", hint=hint)
        budgets.append(budget)
    if len({word.strip()[-1].isdigit() for word in text.split(",")}) > 1:
        hint = "give each its unit, and write a fraction with a point: `24GiB,1.5GiB`"
        raise InputError(f"only some of the sizes in `{text}` have a unit", hint=hint)
    return budgets


def spell_memory(nbytes: int) -> str:
    """The shortest spelling that `parse_memory` reads back as exactly `nbytes`."""
    exact = [f"{nbytes // unit}{name}" for name, unit in _BINARY_UNITS + _DECIMAL_UNITS if nbytes % unit == 0]
    return min([*exact, f"{nbytes}B"], key=len)


def spell_rate(rate: float, unit: str) -> str:
    """As a config takes it."""
    power = next((it for it in range(5, 0, -1) if rate >= 1000**it), 0)
    return f"{rate / 1000**power:.6g}{' kMGTP'[power].strip()}{unit}"


def format_bytes(nbytes: int) -> str:
    """A rounded amount, for reading."""
    for name, unit in _BINARY_UNITS:
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes} B"
