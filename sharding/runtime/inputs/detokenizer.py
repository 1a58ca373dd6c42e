"""Incremental detokenization. Each token decodes only a short window of the tokens before it."""

import re
from collections.abc import Collection, Sequence

from sharding.runtime.inputs.marks import CONTROL, Marks, unmarked
from sharding.runtime.inputs.tokenizer import REPLACEMENT, Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTEXT_TOKENS = 8  # what a token reads as depends on those just before it
_LONGEST_BYTE_RUN = 64
_TIDIED_CHARACTERS = 12  # so far back, a tokenizer that tidies spaces may change its mind


class TextStream:
    """Text as its tokens come. Its pieces add up to what decoding all at once puts after `before`.

    With byte fallback, one stray byte turns the whole run of bytes around it into U+FFFD. Here it spoils
    no more than the window, so that a long run is neither held back nor decoded again and again.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int] = (),
        shown: Collection[int] = (),
        stops: Sequence[str] = (),
    ) -> None:
        """Special tokens are left out, but for those `shown` and those that a stop string has."""
        self._tokenizer = tokenizer
        in_stops = tokenizer.special_ids_in(stops).difference(shown) if stops else set()
        self._hidden = tokenizer.special_ids.difference(shown, in_stops)
        self._only_for_stops = [str(tokenizer.word(token)) for token in in_stops]
        self._margin = _TIDIED_CHARACTERS if tokenizer.tidies else 0
        self._window = self._context_in(before)
        self._text = tokenizer.decode(self._window)
        self._given = len(self._text)
        self._byte_run = 0

    def add(self, token: int) -> str:
        """The text that this token settles."""
        if not self._counts(token):
            return ""
        if self._byte_of(token) is not None:
            return self._add_byte(token)
        self._byte_run = 0
        self._append(token)
        # The last character may still lack bytes.
        unsettled = self._margin + self._text.endswith(REPLACEMENT)
        new = self._text[self._given : max(0, len(self._text) - unsettled)]
        self._given += len(new)
        if len(self._window) > 2 * _CONTEXT_TOKENS:
            self._halve_window()
        return new

    def rest(self) -> str:
        """The text that is not settled yet."""
        return self._text[self._given :]

    def restart(self) -> None:
        """Forget the rest. The next token reads as within a text."""
        self._window, self._byte_run = list(self._tokenizer.ordinary_start), 0
        self._text = self._tokenizer.decode(self._window)
        self._given = len(self._text)

    def visible(self, text: str) -> str:
        """Without the special tokens that were written out only for stop strings to match."""
        for word in self._only_for_stops:
            text = text.replace(word, "")
        return text

    def _add_byte(self, token: int) -> str:
        settled = ""
        if self._byte_run >= _LONGEST_BYTE_RUN and self._starts_character(token, self._window):
            settled = self.rest()
            self.restart()
        self._byte_run += 1
        self._append(token)
        return settled

    def _append(self, token: int) -> None:
        self._window.append(token)
        self._text = self._tokenizer.decode(self._window)

    def _halve_window(self) -> None:
        window, rest = self._window[len(self._window) // 2 :], self.rest()
        text = self._tokenizer.decode(window)
        if len(text) > len(rest) and text.endswith(rest):
            self._window, self._text, self._given = window, text, len(text) - len(rest)

    def _context_in(self, tokens: Sequence[int]) -> list[int]:
        """Their last ones, from the start of a character."""
        kept: list[int] = []
        for token in filter(self._counts, reversed(tokens)):
            kept.append(token)
            if len(kept) >= (_LONGEST_BYTE_RUN if self._continues_character(token) else _CONTEXT_TOKENS):
                break
        return kept[::-1]

    def _starts_character(self, token: int, before: Sequence[int]) -> bool:
        """In UTF-8, at most three bytes continue a character."""
        return not self._continues_character(token) or all(map(self._continues_character, before[-3:]))

    def _continues_character(self, token: int) -> bool:
        return self._byte_of(token) in range(0x80, 0xC0)

    def _byte_of(self, token: int) -> int | None:
        found = _BYTE_TOKEN.fullmatch(self._tokenizer.word(token) or "")
        return int(found[1], 16) if found else None

    def _counts(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.word(token) is not None


class MarkedStream:
    """A `TextStream` that also gives the marks."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        marks: Marks,
        before: Sequence[int],
        shown: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self._words = marks.words
        self._stream = TextStream(tokenizer, before, {*shown, *marks.words}, stops)

    def add(self, token: int) -> str:
        if (word := self._words.get(token)) is None:
            return unmarked(self._stream.add(token))
        before = self.rest()
        self._stream.restart()
        return before + CONTROL + word

    def rest(self) -> str:
        return unmarked(self._stream.rest())

    def visible(self, text: str) -> str:
        return self._stream.visible(text)
