"""Text that remembers its control tokens, so that a model which only spells one out has marked nothing."""

import re
from collections.abc import Collection, Mapping
from functools import cache

CONTROL = "\ufdd0"  # precedes a control token's word; Unicode keeps it for a program's own use


def unmarked(text: str) -> str:
    return text.replace(CONTROL, "")


class Marks:
    """The control tokens that a reader looks for."""

    def __init__(self, tokens: Mapping[str, int], special: Collection[int] = ()) -> None:
        self.tokens, self.words = tokens, {token: word for word, token in tokens.items()}
        self._any = re.compile(f"({any_of(tokens)})")
        self._special = re.compile(f"{CONTROL}(?:{any_of([it for it in tokens if tokens[it] in special])})")
        self.marked = cache(self.mark)  # for the texts of formats

    def mark(self, text: str) -> str:
        """As a `MarkedStream` gives it, if the model has used its control tokens."""
        return self._any.sub(rf"{CONTROL}\1", text)

    def split(self, text: str) -> list[str | int]:
        """Into control tokens, and the texts between them."""
        return [self.tokens.get(piece, piece) for piece in self._any.split(text) if piece]

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)


def any_of(words: Collection[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
