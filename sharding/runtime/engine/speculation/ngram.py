"""Drafts by lookup: what followed the longest earlier match of a sequence's last tokens."""

from bisect import bisect
from collections.abc import Iterable

from sharding.runtime.engine.sequence import Sequence
from sharding.runtime.engine.speculation.drafter import Drafter, Guess

_LONGEST = 64  # of a match
_LENGTHS, _CHANCES = (2, 3, 4, 6, 10, 20), (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95)
_SEPARATOR = 0x10FFFF


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each, since Python searches text at the speed of C."""
    return "".join(chr(min(token, _SEPARATOR)) for token in tokens)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._known: dict[Sequence, tuple[str, int]] = {}  # the text, and how many of its tokens are in that

    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        return [_after_longest_match(self._text(it) + _spelled(it.tokens[it.certain :])) for it in sequences]

    def _text(self, sequence: Sequence) -> str:
        """A prediction stands behind a copy of the prompt's end, so that the answer's start finds it."""
        request = sequence.request
        if sequence not in self._known:
            before = [*request.prompt[-_LONGEST:], *request.prediction, _SEPARATOR]
            self._known[sequence] = _spelled(before if request.prediction else ()), 0
        text, count = self._known[sequence]
        self._known[sequence] = text + _spelled(sequence.tokens[count : sequence.certain]), sequence.certain
        return self._known[sequence][0]

    def forget(self, sequence: Sequence) -> None:
        self._known.pop(sequence, None)


def _after_longest_match(text: str) -> Guess | None:
    """Of equally long matches, the latest counts."""
    length, end, limit = 0, 0, len(text) - 1
    while length < _LONGEST and (found := text.rfind(text[-length - 1 :], 0, limit)) >= 0:
        length += 1
        end = found + length
        while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
            length += 1
        limit = end - 1
    if not length or (token := ord(text[end])) == _SEPARATOR:
        return None
    return Guess(token, _CHANCES[bisect(_LENGTHS, length)])
