"""Reading the calls of tools that follow a format's opening."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from sharding.runtime.inputs.answer_formats import CallFormat, Notation
from sharding.runtime.inputs.argument_types import Schema, alternatives, member_schemas, model_json, typed
from sharding.runtime.inputs.marks import CONTROL, Marks, unmarked

KEY = rf'[^<>"\n/{CONTROL}][^<>"\n{CONTROL}]{{0,200}}'
_PLACEHOLDERS = {
    "NAME": rf'(?P<name>[^\s<>"\[\]{{}}{CONTROL}]{{1,200}})',
    "KEY": f"(?P<key>{KEY})",
    "TYPE": r"(?P<type>\w+)",
    "INDEX": r"\d+",
    "CALLID": r"\w+",
    "\n": r"\s*+",
}
PLACEHOLDER = re.compile(f"({'|'.join(_PLACEHOLDERS)})")
_SPACE, _BETWEEN = re.compile(r"\s*"), re.compile(r"[\s;]*")


class Call(NamedTuple):
    name: str
    arguments: Any


class Found(NamedTuple):
    calls: list[Call]
    end: int
    is_closed: bool


@cache
def _pattern(text: str) -> re.Pattern[str]:
    return re.compile("".join(_PLACEHOLDERS.get(it) or re.escape(it) for it in PLACEHOLDER.split(text)))


class CallReader:
    def __init__(self, form: CallFormat, marks: Marks, schemas: Mapping[str, Schema]) -> None:
        """`schemas` has the parameters of each function that may be called."""
        self._form, self._marks, self._schemas = form, marks, schemas

    def read(self, text: str, start: int) -> Found:
        """As many whole calls as there are from `start` on."""
        calls, end, closing = list[Call](), start, self._marks.marked(self._form.closing)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            while True:
                at = _skip(_BETWEEN, text, end)
                if calls and closing and text.startswith(closing, at):
                    return Found(calls, at + len(closing), True)
                more, after = self._objects(text, at) if self._form.is_json else self._named(text, at)
                if not more or any(call.name not in self._schemas for call in more):
                    break
                calls, end = calls + more, after
        return Found(calls, end, False)

    def _objects(self, text: str, at: int) -> tuple[list[Call], int]:
        found, end = model_json.raw_decode(text, at)
        objects = found if isinstance(found, list) else [found]
        return [Call(it["name"], it.get("arguments", it.get("parameters", {}))) for it in objects], end

    def _named(self, text: str, at: int) -> tuple[list[Call], int]:
        head = [found for it in self._form.heads if (found := self._match(it, text, at))][0]  # noqa: RUF015
        root, notation = self._schemas[head["name"]], self._form.notation
        if notation is None:
            arguments, end = model_json.raw_decode(text, _skip(_SPACE, text, head.end()))
        elif notation.quote:
            arguments, end = _with_own_quotes(text, head.end(), self._marks.marked(notation.quote))
        else:
            members, end = self._members(notation, text, head.end(), alternatives(root, root), root)
            arguments = dict(members)
        # Without a tail, only the closing shows that no argument is missing.
        ending = self._form.tail or (self._form.closing if notation and not notation.quote else "")
        if not isinstance(arguments, dict) or not (tail := self._match(f"\n{ending}", text, end)):
            raise ValueError("the call is cut short")
        return [Call(head["name"], arguments)], tail.end() if self._form.tail else end

    def _members(
        self, notation: Notation, text: str, at: int, kinds: list[Schema], root: Schema
    ) -> tuple[list[tuple[str, Any]], int]:
        members, before = list[tuple[str, Any]](), "\n" + notation.before.removesuffix("\n")
        while opened := self._match(before, text, at):
            key, start = opened["key"], opened.end()
            own = member_schemas(kinds, key, root)
            closing = self._marks.marked(notation.after.strip()).replace("KEY", key)
            inner, end = self._members(notation, text, start, own, root) if notation.item else ([], start)
            value = unmarked(text[end : (stop := text.index(closing, end))])
            if notation.before.endswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            if inner:
                is_list = {name for name, _ in inner} == {notation.item} and not any(
                    notation.item in kind.get("properties", ()) for kind in own
                )
                members.append((key, [item for _, item in inner] if is_list else dict(inner)))
            elif notation.types:
                members.append((key, value if opened["type"] == notation.types[0] else typed(value, [])))
            else:
                members.append((key, typed(value, own)))
            at = stop + len(closing)
        return members, at

    def _match(self, written: str, text: str, at: int) -> re.Match[str] | None:
        return _pattern(self._marks.marked(written)).match(text, at)


def _with_own_quotes(text: str, at: int, quote: str) -> tuple[Any, int]:
    """Turns Gemma's notation into JSON, up to its last brace."""
    own = re.escape(quote)
    pieces = re.compile(
        rf'{own}(?P<text>.*?){own}|"(?:\\.|[^"\\])*+"|(?P<key>[^\s"{{}}\[\],:{CONTROL}][^"{{}}\[\],:{CONTROL}]*+)(?=:)'
        rf'|[^\s"{{}}\[\],:{CONTROL}]++|[\s{{}}\[\],:]',
        re.DOTALL,
    )
    written, depth = [], 0
    while piece := pieces.match(text, at):
        bare = piece["key"].strip() if piece["key"] else piece["text"]
        written.append({"None": "null"}.get(piece[0], piece[0]) if bare is None else json.dumps(bare))
        at, depth = piece.end(), depth + {"{": 1, "}": -1}.get(piece[0], 0)
        if not depth:
            break
    return model_json.decode("".join(written)), at


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
