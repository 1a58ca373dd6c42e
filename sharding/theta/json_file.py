"""config.json and the index: JSON objects as editors save them, with positions for errors."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding.errors import InputError, Position
from sharding.files import decode_text

MAX_DEPTH = 32
MAX_ITEMS = 5_000_000  # bounds the memory that parsing takes
_MAX_SHOWN = 200  # characters of a line; a minified file is all one line

_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[\[\]{}]')


@dataclass(frozen=True)
class JsonFile:
    where: str
    text: str
    data: dict[str, Any]

    def position(self, key: str) -> Position | None:
        """Where `key`, or a dotted path to it, is written: the outermost match, and of those the last."""
        matches = [
            (-len(path), start, stop)
            for path, start, stop in _keys(self.text)
            if any(".".join(path[depth:]) == key for depth in range(len(path)))
        ]
        if not matches:
            return None
        _, start, stop = max(matches)
        return _position(self.where, self.text, start, stop - start)


def read_json_file(path: Path, where: str, max_bytes: int) -> JsonFile:
    return parse_json(_read_text(path, where, max_bytes), where)


def read_json_value(path: Path, where: str, max_bytes: int) -> Any:
    return _parse_value(_read_text(path, where, max_bytes), where)


def parse_json(text: str, where: str) -> JsonFile:
    data = _parse_value(text, where)
    if not isinstance(data, dict):
        raise InputError(f"{where} must hold a JSON object", at=_position(where, text, 0, 1))
    return JsonFile(where, text, data)


def _parse_value(text: str, where: str) -> Any:
    if has_too_many_items(text):
        raise InputError(f"{where} has more than {MAX_ITEMS:,} JSON items")
    too_deep = InputError(f"{where} is nested more than {MAX_DEPTH} levels deep")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where} is not valid JSON: {error.msg.removesuffix(' at')}",
            at=_position(where, text, error.pos, 1),
            hint="JSON has double quotes, no comments and no comma before a closing bracket",
        ) from None
    except ValueError:
        raise InputError(f"{where} has a number with too many digits") from None
    except RecursionError:
        raise too_deep from None
    if isinstance(data, dict | list) and _depth(data) > MAX_DEPTH:
        raise too_deep
    return data


def has_too_many_items(text: str) -> bool:
    return sum(map(text.count, ",[{")) > MAX_ITEMS


def _read_text(path: Path, where: str, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{where} is larger than the limit of {max_bytes:,} bytes")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {where}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{where} is not Unicode text", hint="save it as UTF-8") from None
    start = text.lstrip()[:32]
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{where} is a git-lfs pointer", hint="run `git lfs pull` in its repository")
    if not start or start.startswith("<"):
        raise InputError(f"{where} is {'an HTML page' if start else 'empty'}", hint="download the file again")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _depth(data: object) -> int:
    depth = 0
    level: list[Any] = [data]
    while level:
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        depth, level = depth + 1, [child for child in children if type(child) in (dict, list)]
    return depth


def _keys(text: str) -> Iterator[tuple[list[str], int, int]]:
    """Each key of a valid JSON text: its path, and where it starts and stops."""
    path: list[str] = []
    for token in _TOKEN.finditer(text):
        if token[2]:
            path[-1] = json.loads(token[1])
            yield [name for name in path if name], *token.span(1)
        elif token[0] in "[{":
            path.append("")
        elif token[0] in "]}":
            path.pop()


def _position(where: str, text: str, offset: int, length: int) -> Position:
    start = text.rfind("\n", 0, offset) + 1
    line = text[start:].partition("\n")[0]
    shown = line if len(line) <= _MAX_SHOWN else ""
    return Position(where, text.count("\n", 0, offset) + 1, offset - start + 1, length, shown)
