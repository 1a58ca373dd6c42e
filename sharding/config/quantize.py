"""`quantize`: a format's name, or the long form."""

from dataclasses import replace
from typing import Any

from sharding.config import scalars
from sharding.config.fields import Either, Key, MapOf, Record, Values
from sharding.config.types import FormatRule, Quantize
from sharding.errors import InputError, Position

NONE = "none"
MAX_GROUP = 2**16
_WORD = 8  # weights of 4 bits

_FORMAT = scalars.choice(["int8", "fp8", "int4", NONE])
QUANTIZE = Either[str | Values](
    _FORMAT,
    Record(
        {
            "format": Key(_FORMAT, "Of the weights that no rule matches.", required=True),
            "group": Key(scalars.integer(_WORD, MAX_GROUP), "So many inputs share a scale; a multiple of 8."),
            "rules": Key(
                MapOf(_FORMAT, '{"*.o_proj.weight": int8, "lm_head.*": none}'),
                "Globs over checkpoint keys, each with a format or `none`. The last match wins.",
                (),
            ),
        },
        "quantize: {format: int4, group: 64}",
    ),
)


def build_quantize(given: str | Values | None, at: Position | None) -> Quantize | None:
    if not isinstance(given, Values):
        return None if given in (None, NONE) else Quantize(given, at=at)
    if (group := given["group"]) and group % _WORD:
        hint = "32, 64 and 128 are usual"
        raise InputError(
            f"`group` must be a multiple of {_WORD}, not {group}", at=given.at("group"), hint=hint
        )
    rules = tuple(FormatRule(it.name, None if it.value == NONE else it.value, it.at) for it in given["rules"])
    quantize = Quantize(given["format"], group, rules, at)
    return quantize if quantize.format != NONE else replace(quantize, format=None) if rules else None


def spelled_quantize(quantize: Quantize) -> Any:
    """As a config has it."""
    rules = {rule.pattern: rule.format or NONE for rule in quantize.rules}
    further = {name: it for name, it in (("group", quantize.group), ("rules", rules)) if it}
    return {"format": quantize.format or NONE, **further} if further else quantize.format
