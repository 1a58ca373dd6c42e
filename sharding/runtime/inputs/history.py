"""Rewriting a conversation's tools, calls and reasoning into the form that its chat template takes.

Templates differ, and most fail or drop something in silence when given another form. So each is tried once
on a few small conversations.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any

from sharding.runtime.inputs.answer_formats import CALL_FORMATS, HERMES, REASONINGS, CallFormat
from sharding.runtime.inputs.calls import Call, CallReader
from sharding.runtime.inputs.chat import Chat, Message, functions_in, parts_of
from sharding.runtime.inputs.marks import Marks

Render = Callable[[Chat], str | None]  # None if the template fails, or leaves a message out

_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "Any"}}}
_FUNCTION = {"name": "probe_function", "description": "Any", "parameters": _SCHEMA}
_QUESTION = {"role": "user", "content": "question"}


def _probe(calls: int = 1, function: Mapping[str, Any] = _FUNCTION, **said: str) -> Chat:
    made = [
        {
            "id": f"call_from_elsewhere_{number}",
            "type": "function",
            "function": {"name": function["name"], "arguments": {"probe_key": f"probe_value_{number}"}},
        }
        for number in range(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "result"} for call in made]
    turn: list[Message] = (
        [{"role": "assistant", "content": "", "tool_calls": made, **said}, *results] if calls else []
    )
    return Chat([_QUESTION, *turn], [{"type": "function", "function": function}])


class Habits:
    """What one template takes."""

    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        asked = render(_probe(0))
        self.shows_tools = asked is not None and asked != render(Chat([_QUESTION]))
        self._needs_all_fields = self.shows_tools and render(_probe(0, {"name": "probe_function"})) is None
        self._writes_calls = "tool_calls" in source
        self._inline = next((it for it in REASONINGS if it.is_inline and it.opening in source), None)
        if "reasoning_content" in source:
            self._inline = None
        self._ids = next((it.ids for it in CALL_FORMATS if it.ids and it.opening in source), None)
        self._takes_results = self._takes_several = self._takes_words = self._takes_both = True
        self._short_ids = self._arguments_as_text = False
        mentioned = [it for it in CALL_FORMATS if not it.notation and it.opening and it.opening in source]
        self.call_formats: Sequence[CallFormat] = (
            mentioned[:1] if self.shows_tools or self._writes_calls else []
        )
        written = self._find_form_of_calls() if self._writes_calls else None
        if written is None:
            self._writes_calls = False
            self._takes_results = self._tried(_probe()) is not None and bool(
                self.shows_tools or self.call_formats
            )
            return
        self.call_formats = _formats_of(written)
        both = self._tried(_probe(2))
        self._takes_several = both is not None and ("probe_value_1" in both or "probe_value_0" not in both)
        self._takes_words = self._tried(_probe(content="words")) is not None
        self._takes_both = self._tried(_probe(content="words", reasoning_content="thought")) is not None

    def _find_form_of_calls(self) -> str | None:
        """Takes the first form in which the arguments show, and gives the text."""
        working = []
        for form in product((False, True), repeat=2):
            self._arguments_as_text, self._short_ids = form
            if (text := self._tried(_probe())) is not None:
                if "probe_value_0" in text and "{'probe_key'" not in text:
                    return text
                working.append(form)
        self._arguments_as_text, self._short_ids = working[0] if working else (False, False)
        # DeepSeek R1's has calls only beside a content of None, which transformers never passes on.
        return "" if working and not self.call_formats else None

    def _tried(self, chat: Chat) -> str | None:
        return self._render(replace(chat, messages=self._history(chat.messages)))

    @property
    def _how_to_call(self) -> str:
        form = next((it for it in self.call_formats if not it.notation), HERMES)
        return f"To use a function, write {_written(form, {'name': 'NAME', 'arguments': {'KEY': 'VALUE'}})}"

    def instructed(self, chat: Chat) -> Chat:
        """For a model that shardc holds to another format than the one that its template teaches."""
        return replace(chat, messages=_with_instruction(list(chat.messages), self._how_to_call))

    def adapted(self, chat: Chat) -> Chat:
        messages, tools = self._history(chat.messages), chat.tools
        if tools and not self.shows_tools:
            listed = (json.dumps(function, ensure_ascii=False) for function in functions_in(tools))
            messages, tools = (
                _with_instruction(messages, "\n".join([f"{self._how_to_call}\nThe functions are:", *listed])),
                None,
            )
        elif tools and self._needs_all_fields:
            usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
            given = ({key: it[key] for key in it if it[key] is not None} for it in functions_in(tools))
            tools = [{"type": "function", "function": {**it, **usual, **it}} for it in given]
        return replace(chat, messages=messages, tools=tools)

    def _history(self, messages: Sequence[Message]) -> list[Message]:
        has_calls = any("tool_calls" in message for message in messages)
        if self._ids or self._short_ids:
            messages = list(_with_ids(messages, self._ids))
        if not self._takes_several:
            messages = list(_one_call_each(messages))
        return [
            _as_user(it) if it["role"] == "tool" and has_calls and not self._takes_results else self._turn(it)
            for it in messages
        ]

    def _turn(self, message: Message) -> Message:
        message = dict(message)
        if self._inline and (thought := message.pop("reasoning_content", None)):
            message["content"] = self._inline.opening + thought + self._inline.closing + _text_of(message)
        if "tool_calls" not in message:
            return message
        if not self._writes_calls:
            form = self.call_formats[0] if self.call_formats else HERMES
            calls = (_written(form, call["function"]) for call in message.pop("tool_calls"))
            return message | {"content": "\n".join(filter(None, [_text_of(message), *calls]))}
        if not self._takes_both and self._takes_words and message.get("reasoning_content"):
            both = filter(None, [message["reasoning_content"], _text_of(message)])
            message |= {"reasoning_content": "\n".join(both), "content": ""}
        if not self._takes_words:
            message["content"] = ""
        if self._arguments_as_text:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message


def _formats_of(written: str) -> list[CallFormat]:
    """The family that reads the probe's call back."""
    wanted = [Call("probe_function", {"probe_key": "probe_value_0"})]
    reading = []
    for form in CALL_FORMATS:
        reader = CallReader(form, Marks({}), {"probe_function": _SCHEMA})
        places = re.finditer(re.escape(form.opening) or "(?={)", written)
        if any(reader.read(written, place.end()).calls == wanted for place in places):
            reading.append(form)
    family = max(reading, key=lambda form: len(form.opening) + len(form.closing)).family if reading else None
    return [form for form in CALL_FORMATS if form.family == family]


def _text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part.get("text"))


def _written(form: CallFormat, function: Mapping[str, Any]) -> str:
    head = form.heads[0].replace("INDEX", "0").replace("NAME", str(function.get("name")))
    call = head + json.dumps(function["arguments"], ensure_ascii=False) + form.tail
    return form.opening + call.join(form.around).strip() + form.closing


def _as_user(result: Message) -> Message:
    images = [part for part in parts_of(result) if "image" in part]
    text = f"<tool_response>{_text_of(result)}</tool_response>"
    return {"role": "user", "content": [{"type": "text", "text": text}, *images] if images else text}


def _with_instruction(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{_text_of(messages[0])}\n\n{text}"}, *messages[1:]]


def _with_text_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_ids(messages: Sequence[Message], form: str | None) -> Iterator[Message]:
    """In this form, or else as nine letters and digits. A call keeps its new id from turn to turn."""

    def short(given: Any) -> str:
        is_short = re.fullmatch("[A-Za-z0-9]{9}", text := str(given))
        return text if is_short else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    new: dict[str, str] = {}
    numbers = count()
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            numbered = form and form.replace("INDEX", str(next(numbers)))
            name, given = str(call["function"].get("name")), str(call.get("id"))
            new[given] = numbered.replace("NAME", name) if numbered else short(given)
            calls.append({**call, "id": new[given]})
        if calls:
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            given = str(message.get("tool_call_id"))
            message = {**message, "tool_call_id": new.get(given) or short(given)}
        yield message


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call becomes a message of its own, which its result follows."""
    waiting: list[Message] = []  # the calls that have not been given yet
    results: list[Message] = []

    def paired() -> Iterator[Message]:
        by_id = {str(result.get("tool_call_id")): result for result in results}
        ordered = [by_id.get(str(turn["tool_calls"][0].get("id"))) for turn in waiting]
        is_by_id = len(by_id) == len(results) == len({id(it) for it in ordered if it})
        following = ordered if is_by_id else [*results, *[None] * len(waiting)]
        for turn, result in zip(waiting, following, strict=False):
            yield from (turn, result) if result else (turn,)
        yield from () if is_by_id else results[len(waiting) :]
        del waiting[:], results[:]

    for message in messages:
        if waiting and message["role"] == "tool":
            results.append(message)
            continue
        yield from paired()
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting.append({**message, "tool_calls": calls[:1]})
            waiting += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        else:
            yield message
    yield from paired()
