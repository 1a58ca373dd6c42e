"""Which marks a checkpoint's answers have, as its tokenizer and its chat template show."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sharding.frontends.response_templates import response_parser
from sharding.runtime.engine.generation import Reader
from sharding.runtime.inputs.answer_formats import (
    BARE_JSON,
    CALL_FORMATS,
    REASONINGS,
    TURN_ENDS,
    CallFormat,
    Reasoning,
    texts_in,
)
from sharding.runtime.inputs.answers import AnswerReader, Expected
from sharding.runtime.inputs.chat import Chat, functions_in, parts_of
from sharding.runtime.inputs.marks import Marks
from sharding.runtime.inputs.templated_answers import REASONING_FIELDS, TemplateReader
from sharding.runtime.inputs.tokenizer import Tokenizer

_ENDING_TOKENS = 64  # of a prompt; what a template writes to begin an answer is among them


class AnswerStyle:
    def __init__(self, tokenizer: Tokenizer, ends: Collection[int], vocabulary: int) -> None:
        self._tokenizer = tokenizer
        controls = {word: token for word, token in tokenizer.controls.items() if token < vocabulary}
        self.ends = frozenset(ends).union(
            tokenizer.end_of_turn(), (controls[word] for word in TURN_ENDS if word in controls)
        )
        own = self._own_template
        written = "\0".join(texts_in((*REASONINGS, *CALL_FORMATS)))
        tokens = {
            word: it for word, it in controls.items() if it not in self.ends and (own or word in written)
        }
        self.marks = Marks(tokens, tokenizer.special_ids)
        # Such as <table>: to a grammar they are no text, though they mark nothing.
        self.other_controls = (
            set(controls.values()) - tokenizer.special_ids - set(tokens.values()) - self.ends
        )
        source = tokenizer.template.source
        # Some templates only open the reasoning, and others only strip it from a history.
        mentioned = (it for it in REASONINGS if _is_mentioned(it, source))
        self.reasoning = _reasoning_of(own) or next(mentioned, None)

    @property
    def call_formats(self) -> Sequence[CallFormat]:
        """Those of the family whose calls the template writes."""
        return self._tokenizer.template.habits.call_formats

    @cached_property
    def _own_template(self) -> dict[str, Any] | None:
        """A format that shardc knows goes first, since only such a one has a grammar."""
        template: dict[str, Any] | None = getattr(self._tokenizer.loaded, "response_template", None)
        if not template or (self.call_formats and BARE_JSON not in self.call_formats):
            return None
        try:
            response_parser(template, "", [])
        except (ValueError, TypeError):  # as one of a later version; the answer then stays content
            return None
        return template

    def expected(self, chat: Chat, prompt: Sequence[int]) -> Expected:
        expected = Expected({it["name"]: it.get("parameters") or {} for it in functions_in(chat.tools)})
        known = [self.reasoning] if self.reasoning else REASONINGS
        if chat.continues:
            said = "".join(part.get("text", "") for part in parts_of(chat.messages[-1]))
            inside = next((it for it in known if said.rfind(it.opening) > said.rfind(it.closing)), None)
            return replace(expected, inside=inside, may_reason=False, continues=not inside)
        ending = self._tokenizer.decode(prompt[-_ENDING_TOKENS:]).rstrip()
        inside = next((it for it in known if ending.endswith(it.opening)), None)
        return replace(
            expected, inside=inside, may_reason=not ending.endswith(tuple(it.closing for it in known))
        )

    def reader(self, expected: Expected, prompt: Sequence[int]) -> Reader:
        if self._own_template and expected.formats is None:
            ending = self._tokenizer.decode(prompt[-_ENDING_TOKENS:])
            return TemplateReader(self.marks, expected, self._own_template, ending)
        formats = CALL_FORMATS if expected.formats is None else expected.formats
        return AnswerReader(self.marks, expected, self.reasoning, formats)


def _is_mentioned(reasoning: Reasoning, source: str) -> bool:
    if reasoning.after:  # the family puts its marks together from tokens that others have too
        return reasoning.opening[: reasoning.opening.index(">") + 1] in source
    return reasoning.opening in source or reasoning.closing in source


def _reasoning_of(template: Mapping[str, Any] | None) -> Reasoning | None:
    for name in REASONING_FIELDS if template else ():
        match template and template["fields"].get(name):
            case {"open": str(opening), "close": str(closing)}:
                return Reasoning(opening.strip(), closing.strip())
    return None
