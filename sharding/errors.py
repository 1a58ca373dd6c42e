"""The failures that shardc explains to its user, each with its exit status."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Position:
    """A stretch of one line in a text file. Lines and columns count from 1."""

    file: str
    line: int
    column: int = 1
    length: int = 0
    text: str = ""


class ShardcError(Exception):
    """The compiler, the runtime or the system failed."""

    status = 3

    def __init__(self, message: str, *, at: Position | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.at = at
        self.hint = hint


class InputError(ShardcError):
    """The user's input is wrong or unsupported."""

    status = 2


class CheckError(ShardcError):
    """A check that the user asked for did not pass."""

    status = 1


def did_you_mean(word: str, options: Iterable[str], count: int = 1) -> str | None:
    """A hint with the options that `word` nearly spells, or abbreviates."""

    def is_close(option: str) -> bool:
        letters = iter(option)
        return all(it in letters for it in word) or difflib.SequenceMatcher(a=option, b=word).ratio() >= 0.7

    nearest = list(filter(is_close, difflib.get_close_matches(word, list(options), n=count, cutoff=0.5)))
    return f"did you mean {' or '.join(f'`{option}`' for option in nearest)}?" if nearest else None
