"""YAML as a tree of text with positions.

Scalars stay text. YAML 1.1 would make `16:32` 992 and `no` false; here the key decides what a value means.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from sharding.config.text import Text, describe_character, read_text, typing_slip
from sharding.errors import InputError, Position

MAX_DEPTH = 16
MAX_VALUES = 20_000

# YAML allows tabs between the tokens of a line, where PyYAML takes only spaces.
_SEPARATING_TABS = re.compile(r"(?<=[:,-]) *\t[ \t]*|(?<![ \t])[ \t]+(?=#|$)")
_QUOTE_THE_PATTERN = 'a pattern that starts with `*` needs quotes: "*.weight"'


@dataclass(frozen=True)
class Scalar:
    at: Position
    text: str
    is_null: bool


@dataclass(frozen=True)
class Items:
    at: Position
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Entry:
    key_at: Position
    value: Node


@dataclass(frozen=True)
class Entries:
    at: Position
    entries: dict[str, Entry]


Node = Scalar | Items | Entries


def read_document(path: Path) -> Node:
    text = read_text(path)
    try:
        return _Builder(text, yaml.parse(_with_plain_spaces(text), yaml.BaseLoader)).document()
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax(error, text) from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape such as "\UFFFFFFFF"
        raise InputError(
            f"{path} has an escape or a directive that is out of range",
            hint="put text with backslashes in single quotes",
        ) from None


def _with_plain_spaces(text: Text) -> str:
    for number, line in enumerate(text.lines):
        # It looks like a space and is none to YAML: a key indented by it would land a level too high.
        if odd := re.search(r"(?:^|[:,-])[ \t]*([^\S \t])", line.partition("#")[0]):
            message = f"{describe_character(odd[1])} is no space to YAML"
            raise InputError(
                message, at=text.position(number, odd.start(1)), hint="type a plain space in its place"
            )
    if text.lines[0].startswith("{"):  # JSON, where indentation means nothing
        return "\n".join(text.lines).replace("\t", " ")
    return "\n".join(_SEPARATING_TABS.sub(lambda blanks: " " * len(blanks[0]), line) for line in text.lines)


class _Builder:
    """Builds the tree from the parser's events, so that a limit stops the reading where it is passed."""

    def __init__(self, text: Text, events: Iterator[yaml.Event]) -> None:
        self._text = text
        self._events = events
        self._anchors: dict[str, tuple[Node, int]] = {}  # each with the number of values in it
        self._values = 0

    def document(self) -> Node:
        next(self._events)
        starts = isinstance(next(self._events), yaml.DocumentStartEvent)
        root = self._node(next(self._events), 0) if starts else None
        if root is None or (isinstance(root, Scalar) and root.is_null):
            raise InputError(
                "the config is empty",
                at=self._text.position(0, 0),
                hint="it needs at least `weights: PATH`; `shardc init` writes a whole one",
            )
        next(self._events)
        if isinstance(second := next(self._events), yaml.DocumentStartEvent):
            raise InputError(
                "a second YAML document starts here",
                at=self._position(second),
                hint="a config is one document: remove this `---`, or move what follows to its own file",
            )
        return root

    def _position(self, event: yaml.Event) -> Position:
        start, end = event.start_mark, event.end_mark
        assert start is not None
        assert end is not None
        return self._text.position(start.line, start.column, end.index - start.index)

    def _count(self, values: int, at: Position) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise InputError(
                f"the config has over {MAX_VALUES:,} values with its aliases expanded, which is the limit",
                at=at,
                hint="one rule with a `*` can stand for many",
            )

    def _node(self, event: yaml.Event, depth: int) -> Node:
        at = self._position(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"`*{event.anchor}` is an alias, but no anchor `&{event.anchor}` ends before it"
                raise InputError(message, at=at, hint=_QUOTE_THE_PATTERN)
            node, values = self._anchors[event.anchor]
            self._count(values, at)
            return node
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if depth > MAX_DEPTH:
            message = f"the config is nested over {MAX_DEPTH} levels deep, which is the limit"
            raise InputError(message, at=at, hint="look for a bracket that is never closed")
        if event.tag not in (None, "tag:yaml.org,2002:str", "tag:yaml.org,2002:int"):
            raise InputError("a config takes no YAML tags", at=at, hint="write the value without the `!...`")
        before = self._values
        self._count(1, at)
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, at)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items(at, tuple(self._children(depth)))
        else:
            node = _entries(list(self._children(depth)), at)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)


def _scalar(event: yaml.ScalarEvent, at: Position) -> Scalar:
    try:
        # JSON writes a character past U+FFFF as two escapes, which PyYAML leaves unjoined.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16").strip()
    except UnicodeDecodeError:
        raise InputError("this text has an escape that is no character", at=at, hint="remove it") from None
    if control := re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(
            f"this value holds the control character {control[0]!r}",
            at=at,
            hint="keep a value on one line, and put text with backslashes in single quotes",
        )
    return Scalar(at, text, is_null=not text or (not event.style and text.lower() in ("~", "null")))


def _entries(children: list[Node], at: Position) -> Entries:
    own: dict[str, Entry] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key, Scalar):
            raise InputError(
                "a key must be text, not a list or a mapping",
                at=key.at,
                hint="put it in quotes; a template's `{{ ... }}` must be filled in first",
            )
        if key.text in own:
            raise InputError(
                f"duplicate key `{key.text}`",
                at=key.at,
                hint=f"it is also on line {own[key.text].key_at.line}; keep one of the two",
            )
        if isinstance(value, Scalar) and not value.text:  # it has no place of its own to point at
            value = Scalar(key.at, "", is_null=True)
        own[key.text] = Entry(key.at, value)
    merged = _merged(own.pop("<<").value) if "<<" in own else {}
    # Order decides between rules, so what a mapping says itself comes after what it merges.
    return Entries(at, {key: entry for key, entry in merged.items() if key not in own} | own)


def _merged(sources: Node) -> dict[str, Entry]:
    merged: dict[str, Entry] = {}
    for source in sources.items if isinstance(sources, Items) else [sources]:
        if not isinstance(source, Entries):
            raise InputError("`<<` merges only mappings", at=source.at, hint="write `<<: *anchor`")
        for key, entry in source.entries.items():
            merged.setdefault(key, entry)
    return merged


def _explain_syntax(error: yaml.MarkedYAMLError, text: Text) -> InputError:
    problem, context = error.problem or "", error.context or ""
    # What is left open is found out only much later; the place to look is where it was opened.
    opened = re.search("stream end|end of stream", problem) or re.search("simple key|an alias", context)
    mark = (error.context_mark if opened else None) or error.problem_mark
    at = text.position(mark.line, mark.column) if mark else text.position(0, 0)
    if re.match(r"(<{7}|={7}|>{7})", at.text):
        return InputError("the config has a merge conflict's markers", at=at, hint="resolve the conflict")
    if at.text.startswith("```"):
        return InputError("the config is inside a Markdown code fence", at=at, hint="remove the lines of ```")
    if "'\\t'" in problem:
        return InputError("YAML does not allow a tab here", at=at, hint="indent with spaces")
    if "an alias" in context:
        return InputError(
            "YAML reads a `*` that is not in quotes as an alias", at=at, hint=_QUOTE_THE_PATTERN
        )
    if "escape" in problem:
        hint = "put text with backslashes in single quotes"
    elif "flow" in context and error.context_mark:
        hint = (
            f"check the commas, and that the bracket opened on line {error.context_mark.line + 1} is closed"
        )
    elif "quoted" in context:
        hint = "close the quote"
    else:
        hint = "check the indentation, and that each key has a colon and a space after it"
    return InputError(f"invalid YAML: {problem}", at=at, hint=typing_slip(at.text.partition("#")[0]) or hint)
