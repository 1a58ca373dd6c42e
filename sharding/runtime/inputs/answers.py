"""Splitting an answer into reasoning, content and calls, as it comes."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from sharding.runtime.engine.generation import Part, before_any_start
from sharding.runtime.inputs.answer_formats import REASONINGS, CallFormat, Reasoning
from sharding.runtime.inputs.argument_types import Schema
from sharding.runtime.inputs.calls import CallReader, Found
from sharding.runtime.inputs.marks import Marks, any_of, unmarked

# Each attempt to read a call may go through the whole answer, on the engine's thread.
_MOST_FAILURES = 32


@dataclass(frozen=True)
class Expected:
    """What an answer may hold, and where its prompt has left off."""

    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the functions that it may call
    formats: Sequence[CallFormat] | None = None  # if a grammar holds its calls to these
    is_single_call: bool = False
    inside: Reasoning | None = None
    may_reason: bool = True
    continues: bool = False  # the content of the last message
    keeps_special: bool = False


def tool_calls_in(parts: Iterable[Part]) -> list[dict[str, Any]]:
    """As OpenAI's messages have them. Mistral's templates take only ids of nine letters and digits."""
    return [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": name, "arguments": text}}
        for kind, text, name in parts
        if kind == "call"
    ]


class PartWriter:
    """Gathers parts. White space that only sets marks off is dropped."""

    def __init__(self, marks: Marks, expected: Expected) -> None:
        self._marks, self._expected = marks, expected
        self._parts: list[Part] = []
        self._space = {"content": "", "reasoning": ""}  # held until more follows
        self._has_said = {"content": expected.continues, "reasoning": False}
        self._follows_mark = self.is_done = False

    def _say(self, kind: Literal["content", "reasoning"], text: str) -> None:
        hides = kind == "content" and not self._expected.keeps_special
        text = unmarked(self._marks.without_special(text) if hides else text)
        if not (said := text.rstrip()):
            self._space[kind] += text
            return
        if kind == "content" and not self._expected.schemas:
            said = text
        said, self._space[kind] = self._space[kind] + said, text[len(said) :]
        if not self._has_said[kind] and (self._follows_mark or kind == "reasoning"):
            said = said.lstrip()
        if kind == "content":
            self._follows_mark = False
        self._has_said[kind] = True
        self._parts.append(Part(kind, said))

    def _call(self, name: str, arguments: Any) -> None:
        if not self.is_done:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._parts.append(Part("call", unmarked(text).encode(errors="backslashreplace").decode(), name))
        self._space["content"], self._follows_mark = "", True
        self.is_done = self._expected.is_single_call

    def _taken(self, is_last: bool) -> list[Part]:
        if is_last and self._space["content"] and not self._follows_mark:
            self._parts.append(Part("content", self._space["content"]))
        parts, self._parts = self._parts, []
        return parts


class AnswerReader(PartWriter):
    """Reads the formats of `answer_formats`. What is no whole call of a given function stays content."""

    def __init__(
        self, marks: Marks, expected: Expected, reasoning: Reasoning | None, formats: Sequence[CallFormat]
    ) -> None:
        """`reasoning` is the model's own. At the start of an answer, any other is recognised too."""
        super().__init__(marks, expected)
        known = (*REASONINGS, reasoning) if reasoning else REASONINGS
        self._openings = {marks.marked(it.opening): it for it in known}
        self._formats: dict[str, list[CallFormat]] = {}
        for form in formats if expected.schemas else ():
            self._formats.setdefault(marks.marked(form.opening), []).append(form)
        self._inside, self._is_fresh = expected.inside, not expected.continues
        self._held, self._failures = "", 0
        self._calling: str | None = None  # the opening that the held text begins with
        self._adopt(expected.inside or reasoning)

    @property
    def is_reasoning(self) -> bool:
        return self._inside is not None

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        searched, self._held = len(self._held), self._held + text
        while self._held and not self.is_done and self._step(searched, is_last):
            searched = 0
        return self._taken(is_last)

    def _adopt(self, reasoning: Reasoning | None) -> None:
        self._framing: set[str] = set()
        self._watched = set(self._formats)
        if reasoning:
            ends = (reasoning.after, reasoning.content_opening, reasoning.content_closing)
            self._framing = set(map(self._marks.marked, (*ends, *reasoning.framing)))
            if reasoning.repeats:
                self._watched.add(self._marks.marked(reasoning.opening))
        self._watched = (self._watched | self._framing) - {""}

    def _step(self, searched: int, is_last: bool) -> bool:
        """Whether it has come to another region."""
        if self._calling is not None:
            return self._read_calls(self._calling, searched, is_last)
        if self._inside:
            if is_closed := self._say_until("reasoning", {self._marks.marked(self._inside.closing)}, is_last):
                self._inside, self._follows_mark = None, True
                self._space["reasoning"] = "\n"  # before a later stretch
            return bool(is_closed)
        is_first = not self._has_said["content"]
        if is_first and "" in self._formats and not self._failures and self._held.lstrip().startswith("{"):
            self._calling = ""
            return True
        if self._is_fresh and is_first and (opening := self._first_opening(is_last)) != "":
            return opening is not None
        mark = self._say_until("content", self._watched, is_last)
        if mark in self._formats:
            self._calling, self._held = mark, mark + self._held
        elif mark in self._openings:
            self._inside = self._openings[mark]
        return mark is not None

    def _first_opening(self, is_last: bool) -> str | None:
        """Enters the reasoning that the answer begins with. Empty if there is none, None if it may come."""
        text = self._held.lstrip()
        for opening, reasoning in self._openings.items():
            for mark in (opening, self._marks.marked(reasoning.closing)):
                if text.startswith(mark):
                    self._inside, self._held = reasoning, text.removeprefix(opening)
                    self._is_fresh, self._space["content"] = False, ""
                    self._adopt(reasoning)
                    return mark
                if text and mark.startswith(text) and not is_last:
                    return None
        return ""

    def _say_until(self, kind: Literal["content", "reasoning"], marks: set[str], is_last: bool) -> str | None:
        """The first of these marks, if the held text has one."""
        held = self._held
        found = _search(frozenset(marks)).search(held)
        end = found.start() if found else len(held) if is_last else before_any_start(held, marks)
        self._say(kind, held[:end])
        self._held = held[found.end() if found else end :]
        return found[0] if found else None

    def _read_calls(self, opening: str, searched: int, is_last: bool) -> bool:
        held, formats = self._held, self._formats[opening]
        closings = (self._marks.marked(form.closing) for form in formats if form.closing)
        may_be_closed = any(held.find(it, max(0, searched - len(it) + 1)) >= 0 for it in closings)
        if not (is_last or (may_be_closed and self._failures < _MOST_FAILURES)):
            return False
        readers = (CallReader(form, self._marks, self._expected.schemas) for form in formats)
        found = max((reader.read(held, len(opening)) for reader in readers), key=_reach)
        self._failures += not found.is_closed and not (is_last and found.calls)
        if not (found.is_closed or is_last):
            return False
        for call in found.calls:
            self._call(*call)
        if not found.calls:
            end = len(opening) if self._failures <= 2 * _MOST_FAILURES else len(held)
            self._say("content", unmarked(held[:end]))
            found = found._replace(end=end)
        self._calling, self._held = None, held[found.end :]
        return True


def _reach(found: Found) -> tuple[bool, int]:
    return found.is_closed, found.end


@lru_cache(maxsize=64)
def _search(marks: frozenset[str]) -> re.Pattern[str]:
    return re.compile(any_of(marks))
