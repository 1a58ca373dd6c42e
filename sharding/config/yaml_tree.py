"""YAML as a tree of text with positions.

Scalars stay text. YAML 1.1 would make `16:32` 992 and `no` false; here the key decides what a value means.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from sharding.config.text import Text, describe_character, typing_slip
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


def parse_tree(text: Text) -> Node:
    try:
        root = yaml.compose(_with_plain_spaces(text), partial(_Limited, text))  # type: ignore[arg-type]
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax(error, text) from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape such as "\UFFFFFFFF"
        raise InputError(
            f"{text.file} has an escape or a directive that is out of range",
            hint="put text with backslashes in single quotes",
        ) from None
    tree = root and _converted(root, text)
    if not tree or (isinstance(tree, Scalar) and tree.is_null):
        hint = "it needs at least `weights: PATH`; `shardc init` writes a whole one"
        raise InputError("the config is empty", at=text.position(0, 0), hint=hint)
    return tree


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


def _position(text: Text, item: Any) -> Position:
    """Of an event or a node."""
    start = item.start_mark
    whole = isinstance(item, yaml.CollectionNode)  # its opening bracket stands for it
    return text.position(start.line, start.column, 1 if whole else item.end_mark.index - start.index)


class _Limited(yaml.BaseLoader):
    """Stops at a tag, and where a limit is passed."""

    def __init__(self, text: Text, stream: str) -> None:
        super().__init__(stream)
        self._text = text
        self._sizes: dict[yaml.Node, int] = {}  # how many values each finished node expands to
        self._values = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        at, before = _position(self._text, event), self._values
        if isinstance(event, yaml.AliasEvent):
            if self.anchors.get(event.anchor) not in self._sizes:
                message = f"`*{event.anchor}` is an alias, but no anchor `&{event.anchor}` ends before it"
                raise InputError(message, at=at, hint=_QUOTE_THE_PATTERN)
            self._count(self._sizes[self.anchors[event.anchor]], at)
            return super().compose_node(parent, index)
        if self._depth > MAX_DEPTH:
            message = f"the config is nested over {MAX_DEPTH} levels deep, which is the limit"
            raise InputError(message, at=at, hint="look for a bracket that is never closed")
        if event.tag not in (None, "tag:yaml.org,2002:str", "tag:yaml.org,2002:int"):
            raise InputError("a config takes no YAML tags", at=at, hint="write the value without the `!...`")
        self._count(1, at)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor be used again; PyYAML does not
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[node] = self._values - before
        return node

    def _count(self, values: int, at: Position) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise InputError(
                f"the config has over {MAX_VALUES:,} values with its aliases expanded, which is the limit",
                at=at,
                hint="one rule with a `*` can stand for many",
            )


def _converted(node: yaml.Node, text: Text) -> Node:
    at = _position(text, node)
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, at)
    if isinstance(node, yaml.SequenceNode):
        return Items(at, tuple(_converted(item, text) for item in node.value))
    return _entries([(_converted(key, text), _converted(value, text)) for key, value in node.value], at)


def _scalar(node: yaml.ScalarNode, at: Position) -> Scalar:
    try:
        # JSON writes a character past U+FFFF as two escapes, which PyYAML leaves unjoined.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16").strip()
    except UnicodeDecodeError:
        raise InputError("this text has an escape that is no character", at=at, hint="remove it") from None
    if control := re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(
            f"this value holds the control character {control[0]!r}",
            at=at,
            hint="keep a value on one line, and put text with backslashes in single quotes",
        )
    return Scalar(at, text, is_null=not text or (not node.style and text.lower() in ("~", "null")))


def _entries(pairs: list[tuple[Node, Node]], at: Position) -> Entries:
    own: dict[str, Entry] = {}
    for key, value in pairs:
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
    if "another document" in problem:
        return InputError(
            "a second YAML document starts here",
            at=text.position(at.line - 1, 0, len("---")),
            hint="a config is one document: remove this `---`, or move what follows to its own file",
        )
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
