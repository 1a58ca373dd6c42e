"""How a config spells its scalars: numbers, switches, ranges, sizes and names."""

import re
from collections.abc import Sequence

from sharding.config.fields import Schema, Word
from sharding.config.memory import MEMORY_PATTERN, parse_memory
from sharding.config.types import Size
from sharding.config.yaml_tree import Scalar

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_FACTOR = rf"(?:{_NAME}|0*[1-9][0-9]{{0,9}})"
_DIGITS = r"\+?([0-9]{1,18}|[0-9]{1,3}(?:_[0-9]{3}){1,5})(?:\.0{1,2})?"  # `2.000` may mean two thousand
_RANGE = r"([0-9]{1,9})(?:\s*[-\u2010-\u2014\u2212]\s*([0-9]{1,9}))?"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _string(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"}


def _number_or(minimum: int, pattern: str) -> Schema:
    return {**_string(pattern), "type": ["integer", "string"], "minimum": minimum}


def parse_integer(text: str) -> int | None:
    """A whole number, always in decimal: `010` is ten."""
    found = re.fullmatch(_DIGITS, text)
    return int(found[1]) if found else None


def integer(minimum: int, maximum: int) -> Word[int]:
    def parse(node: Scalar) -> int | None:
        number = parse_integer(node.text)
        return number if number is not None and minimum <= number <= maximum else None

    schema = _number_or(minimum, _DIGITS) | {"maximum": maximum}
    hint = "write one number within that range, in plain digits"
    return Word(f"a whole number from {minimum} to {maximum:,}", parse, schema, hint)


def choice(options: Sequence[str], wanted: str | None = None) -> Word[str]:
    def parse(node: Scalar) -> str | None:
        return node.text.lower() if node.text.lower() in options else None

    wanted = wanted or f"{', '.join(options[:-1])} or {options[-1]}"
    return Word(wanted, parse, {"enum": list(options)}, f"for example `{options[0]}`", options)


def text(wanted: str, example: str, pattern: str = ".+") -> Word[str]:
    return Word(
        wanted,
        lambda node: node.text if re.fullmatch(pattern, node.text) else None,
        _string(pattern),
        f"for example `{example}`",
    )


def _parse_range(node: Scalar) -> range | None:
    found = re.fullmatch(_RANGE, node.text)
    return (range(int(found[1]), int(found[2] or found[1]) + 1) or None) if found else None


def _parse_size(node: Scalar) -> Size | None:
    if (number := parse_integer(node.text)) is not None:
        return number or None
    factors = [factor.strip() for factor in node.text.split("*")]
    return " * ".join(factors) if all(re.fullmatch(_FACTOR, factor) for factor in factors) else None


def _parse_extent(node: Scalar) -> int | str | None:
    return node.text if re.fullmatch(_NAME, node.text) else parse_integer(node.text) or None


SWITCH = Word(
    "true or false",
    lambda node: _SWITCHES.get(node.text.lower()),
    {"type": "boolean"},
    "write `true` or `false`",
)
LAYERS = Word(
    "a range such as 0-11, or one number",
    _parse_range,
    _number_or(0, _RANGE),
    "write the first layer, a hyphen and the last layer; both are included",
)
MEMORY = Word(
    "a size such as 24GiB or 80GB",
    lambda node: parse_memory(node.text),
    {**_string(MEMORY_PATTERN), "type": ["number", "string"], "minimum": 1},
    "the units are kB, MB, GB, TB and KiB, MiB, GiB, TiB; a bare number counts bytes",
)
SIZE = Word(
    "a positive number, one of the model's sizes, or a product of those",
    _parse_size,
    _number_or(1, rf"{_FACTOR}(?:\s*\*\s*{_FACTOR})*"),
    "for example `64`, `head_dim` or `kv_heads * head_dim`",
)
EXTENT = Word(
    "a positive number, or the name of a dynamic size",
    _parse_extent,
    _number_or(1, _FACTOR),
    "give a size that varies a name, and bound that name under `limits`",
)


_AMOUNT = r"([0-9]{1,18}(?:\.[0-9]{1,9})?(?:[eE]\+?[0-9]{1,2})?)\s*"
_BYTES_OR_BITS = "B/s|Bps|(b/s|bps|bit/s)"
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
_DURATION = rf"{_AMOUNT}({'|'.join(_SECONDS)})"


def _rate_pattern(unit: str) -> str:
    return rf"{_AMOUNT}([kKmMgGtTpP]?)(?:{unit})?"


def parse_rate(text: str, unit: str = _BYTES_OR_BITS) -> float | None:
    """So many bytes or operations a second. A group within `unit` matches bits."""
    if not (found := re.fullmatch(_rate_pattern(unit), text.strip())):
        return None
    number, prefix, *bits = found.groups()
    return float(number) * 1000.0 ** " kmgtp".index(prefix.lower() or " ") / (8 if any(bits) else 1) or None


def rate(example: str, unit: str = _BYTES_OR_BITS) -> Word[float]:
    return Word(
        f"a rate such as {example}",
        lambda node: parse_rate(node.text, unit),
        {**_string(_rate_pattern(unit)), "type": ["number", "string"]},
        f"for example `{example}`",
    )


def _parse_duration(node: Scalar) -> float | None:
    found = re.fullmatch(_DURATION, node.text)
    return (float(found[1]) * _SECONDS[found[2]] or None) if found else None


DURATION = Word("a time such as 50us", _parse_duration, _string(_DURATION), "the units are s, ms, us and ns")


def or_word(field: Word[int], word: str) -> Word[int | str]:
    def parse(node: Scalar) -> int | str | None:
        return word if node.text.lower() == word else field.parse(node)

    return Word(field.wanted, parse, {"anyOf": [field.json, {"enum": [word]}]}, field.hint)
