"""The grammar of a whole answer: free reasoning, and then calls, or content that may be held to a schema."""

import re
from collections.abc import Sequence
from typing import Any

from sharding.runtime.inputs.answer_formats import BARE_JSON, HERMES, CallFormat, Reasoning
from sharding.runtime.inputs.answer_style import AnswerStyle
from sharding.runtime.inputs.answers import Expected
from sharding.runtime.server.argument_grammar import ArgumentGrammar
from sharding.runtime.server.bodies import Function
from sharding.runtime.server.lark import SPACE, Lark, literal
from sharding.runtime.server.schemas import ANSWER_STYLE, inline_json, json_grammar

_NO_OBJECT = "/\\s*[^{\\s](?s:.*)/"
_NO_MARKS = Reasoning("", "")


def held_formats(style: AnswerStyle, is_forced: bool) -> Sequence[CallFormat]:
    """Those that a grammar lets a model write. The reader then takes no other for a call."""
    own = [it for it in style.call_formats if it.family != "llama" or not it.opening or _is_token(it, style)]
    return own or ([HERMES, BARE_JSON] if is_forced else [HERMES])


def _is_token(form: CallFormat, style: AnswerStyle) -> bool:
    return form.opening in style.marks.tokens


class AnswerGrammar:
    def __init__(self, style: AnswerStyle, expected: Expected, end_words: Sequence[str]) -> None:
        self._lark, self._expected, self._end_words = (
            Lark(style.marks, style.other_controls),
            expected,
            end_words,
        )
        self._reasoning, self._marks = expected.inside or style.reasoning or _NO_MARKS, style.marks

    def text(self, functions: Sequence[Function], is_forced: bool, schema: dict[str, Any] | None) -> str:
        """`schema` is that of the content."""
        lark, reasoning = self._lark, self._reasoning
        if schema is not None and not functions and reasoning is _NO_MARKS:
            return json_grammar(schema)
        formats = (self._expected.formats or ()) if functions else ()
        regions = {form: self._region(form, functions, is_forced) for form in formats}
        call = regions and lark.either(f"{lark.spelled(it.opening)} {rest}" for it, rest in regions.items())
        if is_forced:
            return lark.text(f"{self._thought()} {call}")
        opening = "" if self._expected.continues else lark.spelled(reasoning.content_opening)
        if schema is not None:
            content = f"{opening} {lark.rule(inline_json(schema, 'response_format', ANSWER_STYLE))}"
        elif reasoning.content_opening:
            content = f"{opening} {lark.free_text()}"
        elif BARE_JSON in formats:
            content = _NO_OBJECT
        else:
            after_text = (f"{lark.until(it.opening, has_marks=False)} {rest}" for it, rest in regions.items())
            ending = f"({lark.spelled(reasoning.content_closing)})?" if reasoning.content_closing else ""
            body = f"{lark.either(after_text)}* {lark.free_text()} {ending}"
            return lark.text(f"{self._thought(space='')} {body}")
        calls = [f"{call} ({SPACE} {call})*"] if call else []
        return lark.text(f"{self._thought()} {lark.either([content, *calls])}")

    def _thought(self, space: str = SPACE) -> str:
        lark, reasoning, expected = self._lark, self._reasoning, self._expected
        if reasoning is _NO_MARKS or not (expected.inside or expected.may_reason):
            return ""
        rest = f"{lark.until(reasoning.closing)} {lark.spelled(reasoning.after)} {space}"
        if expected.inside:
            return rest
        if self._marks.split(reasoning.opening) == [reasoning.opening]:  # or free text would swallow it
            return f"({lark.rule(f'{SPACE} {literal(reasoning.opening)}', 'lazy', '[lazy]')} {rest})?"
        return f"({SPACE} {lark.spelled(reasoning.opening)} {rest})?"

    def _region(self, form: CallFormat, functions: Sequence[Function], is_forced: bool) -> str:
        """What follows the format's opening."""
        lark = self._lark
        if form.between is None:
            return lark.either(self._call(form, it, is_forced, form.closing) for it in functions)
        calls = call = lark.either(self._call(form, it, is_forced, "") for it in functions)
        if not self._expected.is_single_call:
            calls += f" ({lark.spelled(form.between)} {call})*"
        return f"{lark.spelled(form.around[0])} {calls} {lark.spelled(form.around[1] + form.closing)}"

    def _call(self, form: CallFormat, function: Function, is_forced: bool, closing: str) -> str:
        lark, is_strict = self._lark, bool(function.strict)
        heads = lark.either(self._head(form, head, function.name) for head in form.heads)
        # The grammar's end stands in for an end token.
        ending = form.tail + ("" if closing in self._end_words else closing)
        schema = {"type": "object", **(function.parameters or {"additionalProperties": False})}
        if not (is_strict or is_forced):  # nothing was promised of it
            if form.notation and form.notation.quote:
                return f"{heads} {lark.until(closing)}"
            if not (form.notation and form.notation.item):  # nested tags cannot be matched without a schema
                schema = {"type": "object"}
        arguments = ArgumentGrammar(lark, schema, form.notation, is_strict).whole()
        return f"{heads} {arguments} {lark.spelled(ending)}"

    def _head(self, form: CallFormat, head: str, name: str) -> str:
        name = literal(name)[1:-1] if form.is_json else name
        if form.opening:
            return self._lark.spelled(head, NAME=name)
        # The lexer never goes back, so it must find the same lexemes here as in content that is JSON.
        return " ".join(self._lark.spelled(it, NAME=name) for it in re.findall(r'\{|"\w+"|[:,] ', head))
