"""Writing a grammar in llguidance's Lark, over a tokenizer's control tokens."""

import json
from collections.abc import Collection, Iterable
from itertools import groupby

from sharding.runtime.inputs.calls import PLACEHOLDER
from sharding.runtime.inputs.marks import Marks
from sharding.runtime.server.failures import Refusal

SPACE = "/[ \\n]{1,4}/?"  # where any amount is allowed, a model may write nothing else
ANY_TEXT = "/(?s:.*)/"
_MOST_WORK, _STEP_CHARACTERS = 2**23, 100
_FREE = {"\n": SPACE, "INDEX": "/[0-9]{1,4}/", "CALLID": "/[A-Za-z0-9]{9}/"}


def literal(text: str) -> str:
    return json.dumps(text)


class Lark:
    def __init__(self, marks: Marks, other_controls: Collection[int]) -> None:
        self._marks, self._others = marks, frozenset(other_controls)
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._work = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """The name of a rule with this body. A `kind` in capitals makes it a terminal."""
        self.count(len(body))
        if (name := self._names.get(key := f"{kind}{options}:{body}")) is None:
            name = self._names[key] = f"{kind}{len(self._names)}"
            self._lines.append(f"{name}{options}: {body}")
        return name

    def count(self, characters: int = 0) -> None:
        """References can make a small schema a vast grammar, so the work of writing it is bounded."""
        self._work += _STEP_CHARACTERS + characters
        if self._work > _MOST_WORK:
            message = "cannot enforce `tools`: their grammar goes past the limit of its size; simplify them"
            raise Refusal(message, "tools", code="limit_exceeded")

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(body.strip() or '""' for body in bodies)))

    def spelled(self, written: str, **names: str) -> str:
        """A text of a format, with its placeholders filled."""
        items, text = [], ""
        for piece in self._marks.split(written):
            for part in PLACEHOLDER.split(piece) if isinstance(piece, str) else [piece]:
                if isinstance(part, str) and part not in _FREE:
                    text += names.get(part, part)
                    continue
                items += [
                    literal(text) if text else "",
                    _FREE[part] if isinstance(part, str) else self._of([part]),
                ]
                text = ""
        return " ".join(filter(None, [*items, literal(text) if text else ""]))

    def free_text(self) -> str:
        """It has no marks."""
        return f"{self._loose(self._others)} {self.rule(ANY_TEXT, 'TEXT')}"

    def until(self, mark: str, text: str = ANY_TEXT, *, has_marks: bool = True, **names: str) -> str:
        """A text up to the first such mark, and the mark. Only a text of any length has control tokens."""
        pieces = self._marks.split(mark)
        allowed = self._others.union(self._marks.words if has_marks else ()) if text == ANY_TEXT else set()
        first = next((at for at, piece in enumerate(pieces) if isinstance(piece, int)), len(pieces))
        lead = "".join(map(str, pieces[:first]))
        loose, ending = (
            self._loose(set(allowed).difference(pieces[first : first + 1])),
            self.spelled(lead, **names),
        )
        if first == len(pieces):
            return f"{loose} {self.rule(f'{text} {ending}', 'lazy', '[lazy]')}"
        return f"{loose} {self.rule(f'{text} {ending}', 'TEXT')} {self.spelled(mark[len(lead) :], **names)}"

    def _loose(self, tokens: Collection[int]) -> str:
        return f"({self.rule(ANY_TEXT, 'TEXT')} {self._of(tokens)})*" if tokens else ""

    def _of(self, tokens: Collection[int]) -> str:
        """Each has a line of its own, which `schema_trial` finds."""
        runs = [
            [it for _, it in run] for _, run in groupby(enumerate(sorted(tokens)), lambda at: at[1] - at[0])
        ]
        return self.rule(f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>", "token")
