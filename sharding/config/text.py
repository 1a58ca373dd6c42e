"""The text of a config file, however an editor saved it."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from sharding.errors import InputError, Position
from sharding.files import decode_text

MAX_BYTES = 256 * 1024

# Controls, and the characters that YAML takes for line breaks while editors do not.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


@dataclass(frozen=True)
class Text:
    file: str
    lines: tuple[str, ...]

    def position(self, line: int, column: int, length: int = 1) -> Position:
        """The place at a line and column that count from 0, cut to the end of that line."""
        line = min(line, len(self.lines) - 1)
        text = _UNPRINTABLE.sub("\ufffd", self.lines[line])
        return Position(self.file, line + 1, column + 1, max(1, min(length, len(text) - column)), text)


def read_text(path: Path) -> Text:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the config {path}: {error.strerror}",
            hint="give the path of a YAML file; `shardc init` writes one",
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(
            f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config",
            hint="give the path of a YAML file; the checkpoint goes under its `weights` key",
        )
    return as_text(_decode(data, path), path)


def as_text(content: str, path: Path) -> Text:
    text = Text(str(path), tuple(re.split(r"\r*\n|\r", content.lstrip("\ufeff").rstrip("\r\n"))))
    for number, line in enumerate(text.lines):
        if found := _UNPRINTABLE.search(line):
            raise InputError(
                f"YAML does not allow the character {describe_character(found[0])}",
                at=text.position(number, found.start()),
                hint="remove it; a config is plain text",
            )
    return text


def describe_character(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"


def typing_slip(text: str) -> str | None:
    """A hint for text that came from a word processor or a template."""
    if odd := re.search("[\u00a0\u200b-\u200f\u2018-\u201f\u2060\u3000\ufeff\uff01-\uff5e]", text):
        return f"it holds the character {describe_character(odd[0])}; type it again in plain text"
    if re.match(r"\$[{(\w]", text):
        return "shardc does not expand variables; fill them in first"
    return None


def _decode(data: bytes, path: Path) -> str:
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        shown = decode_text(data, "replace")
        *above, before = shown.partition("\ufffd")[0].split("\n")
        raise InputError(
            f"the config is not valid {error.encoding.upper()}",
            at=Text(str(path), tuple(re.split(r"\r?\n", shown))).position(len(above), len(before)),
            hint="save it as UTF-8",
        ) from None
