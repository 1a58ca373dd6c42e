"""A line of a model's source, and errors that point at it."""

import linecache
from dataclasses import dataclass

from sharding.errors import InputError, Position


@dataclass(frozen=True)
class SourceLocation:
    file: str
    line: int
    function: str

    @property
    def position(self) -> Position:
        text = linecache.getline(self.file, self.line).rstrip()
        return Position(self.file, self.line, len(text) - len(text.lstrip()) + 1, len(text.strip()), text)


def refusal(cause: str, location: SourceLocation | None, hint: str | None = None) -> InputError:
    if location is None:
        return InputError(f"cannot export the model: {cause}", hint=hint)
    return InputError(f"cannot export `{location.function}`: {cause}", at=location.position, hint=hint)
