"""A line of a model's source, and errors that point at it."""

import linecache
from dataclasses import dataclass

from sharding.errors import InputError, Position


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    function: str

    @property
    def position(self) -> Position:
        text = linecache.getline(self.file, self.line).rstrip()
        return Position(self.file, self.line, len(text) - len(text.lstrip()) + 1, len(text.strip()), text)


def refusal(cause: str, site: Site | None, hint: str | None = None) -> InputError:
    if site is None:
        return InputError(f"cannot export the model: {cause}", hint=hint)
    return InputError(f"cannot export `{site.function}`: {cause}", at=site.position, hint=hint)
