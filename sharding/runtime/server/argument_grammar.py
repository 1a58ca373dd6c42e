"""The grammar of a function's arguments, in a family's own notation."""

import json
import re
from typing import Any

from sharding.runtime.inputs.answer_formats import Notation
from sharding.runtime.inputs.argument_types import Schema, alternatives, is_plain_text, literals
from sharding.runtime.inputs.calls import KEY
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.lark import ANY_TEXT, SPACE, Lark, literal
from sharding.runtime.server.schemas import inline_json

# Families differ in whether they put a space there.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}
_OF_LISTS = {"type", "items", "minItems", "maxItems"}
_LONGEST = 2**16  # characters or items; a tighter bound still fits the schema
_DEEPEST = 16  # levels in the notation; JSON stands in below them
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"


class ArgumentGrammar:
    def __init__(self, lark: Lark, root: Schema, notation: Notation | None, is_strict: bool) -> None:
        """Unless it `is_strict`, a keyword that llguidance cannot enforce is passed over."""
        self._lark, self._root, self._notation, self._is_strict = lark, root, notation, is_strict
        self._style = _STYLE | {"lenient": not is_strict}
        self._values: dict[tuple[str, str, int], str] = {}

    def whole(self) -> str:
        if self._notation is None:
            return self._json(self._root)
        own = {key: value for key, value in self._root.items() if key != "type" or "$ref" not in self._root}
        kinds = alternatives(own, self._root)
        if not self._notation.quote and self._is_strict and not all(it.keys() <= _OF_OBJECTS for it in kinds):
            keyword = min(key for kind in kinds for key in kind.keys() - _OF_OBJECTS)
            message = f"cannot enforce `{keyword}` on all arguments of a call in this model's format"
            raise Refusal(f"{message}; list them as `properties`, or leave `strict` out", "tools")
        return self._lark.either(
            self._object(self._notation, kind, 0) if kind.keys() <= _OF_OBJECTS or not self._is_strict
            else self._json(kind)
            for kind in kinds
        )  # fmt: skip

    def _json(self, schema: Any) -> str:
        """Each `%json` is a root of its own, so a part with references takes the whole along."""
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            text = json.dumps([schema, self._root]).replace('"$ref": "#', '"$ref": "#/$defs/root')
            schema, root = json.loads(text)
            schema["$defs"] = {"root": root}
        return self._lark.rule(inline_json(schema, "tools", self._style))

    def _object(self, notation: Notation, schema: Schema, depth: int) -> str:
        lark, properties, required = self._lark, schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise Refusal(
                "cannot enforce `tools`: `properties` must be an object, and `required` a list", "tools"
            )
        others, separator = schema.get("additionalProperties", True), '","' if notation.quote else ""
        properties = properties | {str(key): others for key in required if str(key) not in properties}
        if not properties and others is not False:
            return self._open_object(notation, schema, others)
        keys = [key for key, own in properties.items() if own is not False]
        first = rest = ""  # the members from here on: with none before them, and with some
        for key in reversed(sorted(keys, key=str.lower) if notation.quote else keys):
            member = self._member(notation, _written_key(key, notation), properties[key], depth)
            if key in required:
                first, rest = f"{member} {rest}", lark.rule(f"{separator} {member} {rest}")
            else:
                first = lark.either([f"{member} {rest}", first])
                rest = lark.rule(f"({separator} {member})? {rest}")
        return f'"{{" {first} "}}"' if notation.quote else first

    def _open_object(self, notation: Notation, schema: Schema, values: Any) -> str:
        """One whose keys are free. Where the notation cannot hold its values to a schema, it is empty."""
        if notation.quote:
            return self._json(schema)
        if notation.item or values not in (True, {}):
            return ""
        lead, _, trail = notation.before.partition("KEY")
        before = self._lark.either(self._before(trail, "", kind) for kind in notation.types or [""])
        ending = self._lark.until(notation.after.strip())
        return f"({self._lark.spelled(lead)} {_ANY_KEY} {before} {ending} {SPACE})*"

    def _before(self, written: str, key: str, kind: str) -> str:
        edge = literal("\n") if written.endswith("\n") else ""
        return f"{self._lark.spelled(written.removesuffix(chr(10)), KEY=key, TYPE=kind)} {edge}"

    def _member(self, notation: Notation, key: str, schema: Any, depth: int) -> str:
        known = (key, json.dumps(schema), depth)
        self._lark.count(len(known[1]))
        if known not in self._values:
            kinds = [part for kind in alternatives(schema, self._root) for part in self._apart(kind)]
            self._values[known] = self._lark.either(self._written(notation, key, it, depth) for it in kinds)
        return self._values[known]

    def _apart(self, kind: Schema) -> list[Schema]:
        """The texts that it allows by themselves, since those are written in another way."""
        if not kind:
            return [{"type": "string"}, {"type": ["number", "boolean", "null", "object", "array"]}]
        if (listed := literals(kind)) and kind.keys() <= {"type", "enum", "const"}:
            texts = [it for it in listed if isinstance(it, str) and kind.get("type", "string") == "string"]
            others = [it for it in listed if not isinstance(it, str) and kind.get("type") != "string"]
            rest = [{**kind, "enum": others}] if others else []
            return [*({"const": text} for text in texts), *rest] or [kind]
        if not self._is_strict and kind.get("type") == "string" and not listed:
            return [{key: kind[key] for key in ("type", "minLength", "maxLength") if key in kind}]
        return [kind]

    def _written(self, notation: Notation, key: str, kind: Schema, depth: int) -> str:
        """A member of one type. Gemma's items of a list have no key."""
        lark, quote = self._lark, notation.quote
        is_const = kind.keys() == {"const"} and isinstance(kind["const"], str)
        is_text = is_const or is_plain_text(kind)
        types = (notation.types[:1] if is_text else notation.types[1:]) or ("",)
        before = (
            lark.either(self._before(notation.before, key, it) for it in types) if key or not quote else ""
        )
        closing, edge = quote or notation.after.strip(), literal("\n") if notation.after[:1] == "\n" else ""
        after = SPACE if notation.after.endswith("\n") else ""
        if is_const:
            text = literal(kind["const"]) if kind["const"] else ""
            value = f"{lark.spelled(quote)} {text} {edge} {lark.spelled(closing, KEY=key)}"
        elif is_text:
            low, high = _bounds(kind, "minLength", "maxLength")
            text = ANY_TEXT if (low, high) == (0, "") else f"/(?s:.{{{low},{high}}})/ {edge}"
            value = f"{lark.spelled(quote)} {lark.until(closing, text, KEY=key)}"
        else:
            value = f"{self._nested(notation, kind, depth + 1) or self._json(kind)} {edge}"
            value += "" if quote else lark.spelled(closing, KEY=key)
        return f"{before} {value} {after}"

    def _nested(self, notation: Notation, kind: Schema, depth: int) -> str | None:
        if not (notation.quote or notation.item) or depth > _DEEPEST:
            return None
        if kind.get("type") == "object" and kind.keys() <= _OF_OBJECTS and kind.get("properties"):
            return self._object(notation, kind, depth).strip()
        if kind.get("type") != "array" or not kind.keys() <= _OF_LISTS:
            return None
        low, high = _bounds(kind, "minItems", "maxItems")
        if high == 0 or not isinstance(items := kind.get("items", {}), dict):
            return None
        item = self._member(notation, notation.item or "", items, depth)
        if not notation.quote:
            return f"{item}{{{low},{high}}}"
        more = f'("," {item}){{{max(low - 1, 0)},{high and int(high) - 1}}}' if high != 1 else ""
        return f'"[" ({item} {more}){"" if low else "?"} "]"'


def _written_key(key: str, notation: Notation) -> str:
    """As the reader can tell it from the marks around it."""
    if notation.quote:
        return key if re.fullmatch(r"[\w.$@-]+", key) else json.dumps(key)
    if not re.fullmatch(KEY, key):
        message = (
            f"cannot enforce `tools`: this model's format cannot write the name `{key[:100]}`; rename it"
        )
        raise Refusal(message, "tools")
    return key


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | str]:
    """An open end is empty, as in a regular expression."""
    low, high = schema.get(lower, 0), schema.get(upper)
    if type(low) is not int or type(high or 0) is not int or not 0 <= low <= (low if high is None else high):
        raise Refusal(f"cannot enforce `tools`: no value fits `{lower}` and `{upper}`", "tools")
    return low, "" if high is None else min(high, max(low, _LONGEST))
