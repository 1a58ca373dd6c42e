"""Drafts by lookup: what followed the longest earlier match of a sequence's last tokens."""

from bisect import bisect
from collections.abc import Iterable

from sharding.runtime.engine.sequence import Sequence
from sharding.runtime.engine.speculation.drafter import Drafter, Guess

_LONGEST = 64  # of a match
# How often a guess is right, by the length of its match, as counted in SmolLM2's chats and rewritings.
_LENGTHS = (2, 3, 4, 6, 10, 20)
_FROM_REQUEST = (0.2, 0.46, 0.75, 0.9, 0.94, 0.96, 0.99)
_FROM_ANSWER = (0.25, 0.45, 0.55, 0.6, 0.8, 0.87, 0.95)
_DISPUTED = (0.1, 0.11, 0.15, 0.21, 0.3, 0.4, 0.5)  # an equally long match goes on otherwise
_SEPARATOR = 0x10FFFF


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each, since Python searches text at the speed of C."""
    return "".join(chr(min(token, _SEPARATOR)) for token in tokens)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._known: dict[Sequence, tuple[str, int]] = {}  # the text, and how many of its tokens are in that

    def guess(self, sequences: list[Sequence]) -> list[Guess | None]:
        return list(map(self._guess, sequences))

    def _guess(self, sequence: Sequence) -> Guess | None:
        text = self._text(sequence) + _spelled(sequence.tokens[sequence.certain :])
        length, end = _longest_match(text)
        if not length or (token := ord(text[end])) == _SEPARATOR:
            return None
        is_from_answer = len(text) - end <= len(sequence.tokens) - len(sequence.request.prompt)
        is_disputed = text[text.find(text[-length:]) + length] != text[end]
        chances = _DISPUTED if is_disputed else _FROM_ANSWER if is_from_answer else _FROM_REQUEST
        return Guess(token, chances[bisect(_LENGTHS, length)])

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


def _longest_match(text: str) -> tuple[int, int]:
    """Its length and its end. Of equally long matches, the latest counts."""
    length, end, limit = 0, 0, len(text) - 1
    while length < _LONGEST and (found := text.rfind(text[-length - 1 :], 0, limit)) >= 0:
        length += 1
        end = found + length
        if text.endswith(text[-_LONGEST:], 0, end):
            return _LONGEST, end
        while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
            length += 1
        limit = end - 1
    return length, end
