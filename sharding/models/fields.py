"""Typed access to the values of a `config.json`, with errors that point at the key."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sharding.errors import InputError, Position, did_you_mean

Locate = Callable[[str], Position | None]

_LARGEST_INTEGER = 2**31 - 1  # the modules count in 32 bits
_LARGEST_NUMBER = 3e38  # and compute in float32
_PLAIN_VALUE = re.compile(r"true|false|null|[0-9][-+.e0-9]*")


@dataclass(frozen=True)
class Fields:
    """One JSON object. An absent key has its default; `null` is a value, as it is to transformers."""

    values: Mapping[str, Any]
    locate: Locate
    defaults: Mapping[str, Any] = field(default_factory=dict)
    path: str = ""  # of the enclosing objects, as in "text_config."

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return replace(self, defaults={**self.defaults, **defaults})

    def get(self, key: str) -> Any:
        return self.values.get(key, self.defaults.get(key))

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """The first of several names for one setting that the file uses, or else the last."""
        return next((key for key in keys if key in self.values), keys[-1])

    def section(self, key: str) -> "Fields":
        value = self.get(key) if self.has(key) else {}
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Fields(value, self.locate, path=f"{self.path}{key}.")

    def integer(self, key: str, least: int = 1, most: int = _LARGEST_INTEGER) -> int:
        value = self.get(key)
        if not (_is_number(value) and value == int(value) and value >= least):
            raise self.invalid(key, f"a whole number of at least {least}")
        if value > most:
            raise self.invalid(key, f"at most {most:,}")
        return int(value)

    def optional_integer(self, key: str) -> int | None:
        return self.integer(key) if self.has(key) else None

    def number(self, key: str, *, allow_zero: bool = False) -> float:
        value = self.get(key)
        if not (_is_number(value) and (value > 0 or (allow_zero and value == 0))):
            raise self.invalid(key, "a number of at least 0" if allow_zero else "a number above 0")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.list_of(key, "numbers above 0", lambda value: _is_number(value) and value > 0, length)
        return tuple(map(float, values))

    def list_of(
        self, key: str, what: str, accepts: Callable[[Any], bool], length: int | None = None
    ) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list):
            raise self.invalid(key, f"a list of {what}")
        if length not in (None, len(values)):
            raise self.error(key, f"has {len(values)} entries, but the model's sizes call for {length}")
        for value in values:
            if not accepts(value):
                raise self.error(key, f"holds {_shown(value)}, but must be a list of {what}")
        return values

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def choice(self, key: str, options: Collection[str]) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.invalid(key, "a name in quotes")
        if value not in options:
            known = f"implemented: {', '.join(sorted(options))}"
            nearest = did_you_mean(value.lower(), options)
            raise self.unsupported(key, f"{nearest} {known}" if nearest else known)
        return value

    def require(self, key: str, value: object, reason: str) -> None:
        """Refuse a setting of which only one value is implemented."""
        if self.get(key) not in (None, value):
            raise self.unsupported(key, reason)

    def unsupported(self, key: str, hint: str) -> InputError:
        return self.error(key, f"is {_shown(self.get(key))}, which is not implemented", hint)

    def invalid(self, key: str, expected: str) -> InputError:
        found = _shown(self.get(key)) if key in self.values or key in self.defaults else "absent"
        hint = "write it without quotes" if _is_quoted_value(self.get(key)) else None
        return self.error(key, f"is {found}, but must be {expected}", hint)

    def error(self, key: str, problem: str, hint: str | None = None) -> InputError:
        return InputError(
            f"`{self.path}{key}` in config.json {problem}",
            at=self.locate(self.path + key),
            hint=hint or "correct it, or restore the config.json that came with the weights",
        )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST_NUMBER


def _is_quoted_value(value: object) -> bool:
    return isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) is not None


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
