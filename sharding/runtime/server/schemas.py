"""From JSON schemas to grammars that are safe to compile in this process."""

import json
import math
import subprocess
import sys
from functools import lru_cache
from typing import Any, TypeGuard

from llguidance import LLMatcher

from sharding.runtime.server import schema_trial
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.limits import MAX_PROPERTIES, check_limit

# Where any amount of white space is allowed, a model may write nothing else.
ANSWER_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LITERALS = ("const", "enum", "default", "examples")
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_COUNTS = ("maxLength", "maxItems", "maxProperties")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and that as an int64
_LARGEST_LONE_BOUND = 2**59  # a range with one open end must have fewer than 19 digits at the other
_LARGEST_COUNT = 2**31 - 1


def json_grammar(schema: dict[str, Any]) -> str:
    try:
        return LLMatcher.grammar_from_json_schema(_text_of(schema, "response_format"), defaults=ANSWER_STYLE)
    except ValueError as error:
        raise Refusal(f"cannot enforce `response_format`: {error}", "response_format") from None


def inline_json(schema: dict[str, Any], param: str, style: dict[str, Any]) -> str:
    """In llguidance's Lark. The schema is a root, so its references hold."""
    return f"%json {_text_of(schema | {'x-guidance': style}, param)}"


def measured_bytes(grammar: str, param: str) -> int:
    """The memory that it takes once it is compiled. One that is too costly to compile is refused."""
    if (size := _trial(grammar)) is None:
        limits = f"{schema_trial.SECONDS} s, {schema_trial.MEMORY_BYTES // 2**20} MiB or its stack"
        message = f"cannot enforce `{param}`: compiling the schema goes past {limits}; simplify it"
        raise Refusal(message, param, code="limit_exceeded")
    return size


@lru_cache(maxsize=64)
def _trial(grammar: str) -> int | None:
    command = [sys.executable, "-P", schema_trial.__file__]
    # In a session of its own, it does not get the terminal's Ctrl-C.
    result = subprocess.run(command, input=grammar.encode(), capture_output=True, start_new_session=True)
    if result.returncode < 0 or b"MemoryError" in result.stderr:
        return None
    if not result.stdout:
        raise RuntimeError(f"the trial of a schema failed: {result.stderr.decode()}")
    return int(result.stdout)


def _text_of(schema: dict[str, Any], param: str) -> str:
    return json.dumps(_narrowed(schema, param))


def _narrowed(schema: Any, param: str) -> Any:
    """With bounds that llguidance takes. They only get tighter, so an answer still fits the original."""
    if isinstance(schema, list):
        return [_narrowed(part, param) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(properties := schema.get("properties"), dict):
        what = f"the {len(properties):,} properties of an object in `{param}` are"
        check_limit(len(properties), MAX_PROPERTIES, what, "nest them in several objects", param)
    narrowed = {keyword: _narrowed_value(keyword, value, param) for keyword, value in schema.items()}
    bounds = [bound for keyword in _LOWER + _UPPER if _is_number(bound := narrowed.get(keyword))]
    if any(abs(bound) > _LARGEST_LONE_BOUND for bound in bounds):
        return {"minimum": -_LARGEST_BOUND, "maximum": _LARGEST_BOUND} | narrowed
    return narrowed


def _narrowed_value(keyword: str, value: Any, param: str) -> Any:
    if keyword in ("const", "enum") and _has_inexact_number(value):
        message = f"cannot enforce `{param}`: a number in its `{keyword}` is past 2^53; make it a string"
        raise Refusal(message, param)
    if keyword in _LITERALS:
        return value
    if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
        return {name: _narrowed(schema, param) for name, schema in value.items()}
    if not _is_number(value):
        return _narrowed(value, param)
    if keyword in _COUNTS:
        return min(value, _LARGEST_COUNT)
    if keyword not in _LOWER + _UPPER:
        return value
    sign = 1 if keyword in _UPPER else -1
    if -sign * value > _LARGEST_BOUND:
        raise Refusal(f"cannot enforce `{param}`: its `{keyword}` leaves no number that fits 64 bits", param)
    bound = min(sign * value, _LARGEST_BOUND)
    return sign * (bound if float(bound) <= bound else int(math.nextafter(bound, -math.inf)))


def _has_inexact_number(literal: Any) -> bool:
    """llguidance would make the model write a neighbour of it."""
    if isinstance(literal, dict | list):
        return any(map(_has_inexact_number, literal.values() if isinstance(literal, dict) else literal))
    return _is_number(literal) and abs(literal) > 2**53


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)
