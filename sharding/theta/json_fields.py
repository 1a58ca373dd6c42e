"""Typed access to the values of a `config.json`, with errors that point at the key."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from sharding.errors import InputError, Position, did_you_mean

Locate = Callable[[str], Position | None]

_LARGEST_INTEGER = 2**31 - 1  # the modules count in 32 bits
_LARGEST_NUMBER = 3e38  # and compute in float32
_POSITIVE = Annotated[float, Meta(gt=0, lt=_LARGEST_NUMBER)]
_NOT_NEGATIVE = Annotated[float, Meta(ge=0, lt=_LARGEST_NUMBER)]
_WHOLE = Annotated[float, Meta(ge=0, lt=_LARGEST_NUMBER, multiple_of=1)]  # 8.0 is whole too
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

    def read(self, key: str, kind: Any, expected: str) -> Any:
        """The value, if it is of this type."""
        try:
            return msgspec.convert(self.get(key), kind)
        except msgspec.ValidationError:
            raise self.invalid(key, expected) from None

    def section(self, key: str) -> Self:
        values = self.read(key, dict | None, "an object") or {}
        return replace(self, values=values, defaults={}, path=f"{self.path}{key}.")

    def integer(self, key: str, least: int = 1, most: int = _LARGEST_INTEGER) -> int:
        expected = f"a whole number of at least {least}"
        value = int(self.read(key, _WHOLE, expected))
        if not least <= value <= most:
            raise self.invalid(key, expected if value < least else f"at most {most:,}")
        return value

    def optional_integer(self, key: str) -> int | None:
        return self.integer(key) if self.has(key) else None

    def number(self, key: str, *, allow_zero: bool = False) -> float:
        kind, bound = (_NOT_NEGATIVE, "of at least 0") if allow_zero else (_POSITIVE, "above 0")
        return float(self.read(key, kind, f"a number {bound}"))

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        return tuple(self.list_of(key, "numbers above 0", _POSITIVE, length))

    def list_of(self, key: str, what: str, kind: Any, length: int | None = None) -> list[Any]:
        values = self.read(key, list, f"a list of {what}")
        if length not in (None, len(values)):
            raise self.error(key, f"has {len(values)} entries, but the model's sizes call for {length}")
        converted = []
        for value in values:
            try:
                converted.append(msgspec.convert(value, kind))
            except msgspec.ValidationError:
                raise self.error(key, f"holds {_shown(value)}, but must be a list of {what}") from None
        return converted

    def flag(self, key: str) -> bool:
        return bool(self.read(key, bool, "true or false"))

    def choice(self, key: str, options: Collection[str]) -> str:
        value: str = self.read(key, str, "a name in quotes")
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


def _is_quoted_value(value: object) -> bool:
    return isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) is not None


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
