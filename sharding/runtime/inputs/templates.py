"""Applies a chat template with transformers, giving each message in the shape that the template reads.

Some templates read `content` as a text, others as a list of parts, and some differ by role. Given the wrong
shape, most of them print nothing or a Python list. So a trial with a marker for each text comes first.
"""

import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from typing import Any

from sharding.errors import InputError
from sharding.frontends.tokenizing import template_variables
from sharding.runtime.inputs.chat import ROLES, Chat, Message, parts_of
from sharding.runtime.inputs.history import Habits

_MARKER = "shardc{}marker"
_MARKERS = re.compile(r"""(text['"]: ['"])?shardc(\d+)marker""", re.IGNORECASE)
_HINT = "change the messages, or give a plain prompt in the form that the model expects"


class ChatTemplate:
    def __init__(self, owner: Any, location: str) -> None:
        """`owner` is transformers' tokenizer or processor."""
        self._owner, self._location = owner, location
        self._parameters = inspect.signature(owner.apply_chat_template).parameters.keys() - {"documents"}

    @property
    def source(self) -> str:
        """Of all its variants."""
        found = self._owner.chat_template or ""
        return "\n".join(found.values()) if isinstance(found, dict) else str(found)

    @cached_property
    def habits(self) -> Habits:
        def render(chat: Chat) -> str | None:
            with suppress(InputError):
                roles, lost = self._best_shape(chat, chat.messages)
                return (
                    None if lost else str(self.apply(chat, _in_shape(chat.messages, roles), tokenize=False))
                )
            return None

        return Habits(render, self.source)

    def adapted(self, chat: Chat) -> Chat:
        """With its tools, calls and reasoning in the form that the template takes."""
        is_plain = not chat.involves_tools and all("reasoning_content" not in it for it in chat.messages)
        return chat if is_plain else self.habits.adapted(chat)

    def shaped(self, chat: Chat) -> list[dict[str, Any]]:
        """The messages as the template reads them. A system message that it skips joins a neighbour."""
        if not self._owner.chat_template:
            hint = "give a plain prompt, in the form that the model expects, or `serve --chat-template FILE`"
            raise InputError(f"{self._location} has no chat template", hint=hint)
        messages, roles, lost = self._accepted(chat)
        roles_given = [message["role"] for message in messages]
        if lost and (joined := _with_system_joined(messages, lost)):
            roles, still_lost = self._best_shape(chat, joined)
            messages, lost = joined, lost if still_lost else []
        if lost:
            name = f"messages[{lost[0]}], whose role is `{roles_given[lost[0]]}`"
            raise InputError(f"the chat template of {self._location} leaves out {name}", hint=_HINT)
        return _in_shape(messages, roles)

    def _accepted(self, chat: Chat) -> tuple[Sequence[Message], Collection[str], list[int]]:
        """Many templates fail unless the roles alternate after one system message, and some take none."""
        try:
            return chat.messages, *self._best_shape(chat, chat.messages)
        except InputError:
            tried = chat.messages
            for keeps_system in (True, False):
                if (messages := _alternating(chat.messages, keeps_system)) != tried:
                    with suppress(InputError):
                        return messages, *self._best_shape(chat, tried := messages)
            raise

    def apply(self, chat: Chat, messages: Sequence[Message], **options: Any) -> Any:
        """`messages` stand in for the chat's own, and `options` are those of `apply_chat_template`."""
        try:
            return self._owner.apply_chat_template(
                list(messages),
                tools=chat.tools and list(chat.tools),
                add_generation_prompt=chat.awaits_answer and not chat.continues,
                continue_final_message=chat.continues,
                **self._variables(chat),
                **options,
            )
        except Exception as error:  # a template is a program, and fails as one
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            failed = (
                "processor cannot take the chat" if options.get("return_tensors") else "chat template failed"
            )
            raise InputError(f"in {self._location}, the {failed}: {cause}", hint=_HINT) from None

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """Only the template's own: transformers would take any other as an option."""
        if not chat.variables:
            return {}
        found = self._owner.chat_template
        sources = found.values() if isinstance(found, dict) else [found]
        read = frozenset().union(*map(template_variables, sources)) - self._parameters
        return {name: value for name, value in chat.variables.items() if name in read}

    def _best_shape(self, chat: Chat, messages: Sequence[Message]) -> tuple[Collection[str], list[int]]:
        """The roles whose content goes in as parts, and the messages that are lost even so."""
        marked, owners = _marked(messages)
        outcomes, failures = [], []
        for roles in _role_sets(messages):
            trial = _in_shape(marked, roles)
            try:
                text = self.apply(chat, trial, tokenize=False)
            except InputError as error:
                failures.append(error)
                continue
            seen = {
                number
                for in_list, digits in _MARKERS.findall(text)
                if (number := int(digits)) < len(owners)
                and not (in_list and isinstance(trial[owners[number]]["content"], list))
            }
            # Many templates have no place for words beside a tool call.
            lost = [at for n, at in enumerate(owners) if n not in seen and "tool_calls" not in messages[at]]
            if not lost:
                return roles, []
            outcomes.append((roles, lost))
        if not outcomes:
            raise failures[0]
        return min(outcomes, key=lambda outcome: len(outcome[1]))


def _role_sets(messages: Sequence[Message]) -> Iterator[tuple[str, ...]]:
    """The likeliest first: no role has parts, then all have."""
    roles = tuple(sorted(set(map(_role_of, messages))))
    for size in (0, len(roles), *range(1, len(roles))):
        yield from combinations(roles, size)


def _role_of(message: Message) -> str:
    """A model's own roles, such as `ipython`, are mostly for results of tools."""
    return str(message["role"]) if message["role"] in ROLES else "tool"


def _in_shape(messages: Sequence[Message], roles_with_parts: Collection[str]) -> list[dict[str, Any]]:
    def content_of(message: Message) -> Any:
        parts = parts_of(message)
        if _role_of(message) in roles_with_parts or any("image" in part for part in parts):
            return parts
        return "\n".join(part["text"] for part in parts)

    return [{**message, "content": content_of(message)} for message in messages]


def _marked(messages: Sequence[Message]) -> tuple[list[Message], list[int]]:
    """With a numbered marker for each text, and the index of each marker's message."""
    marked: list[Message] = []
    owners: list[int] = []
    for index, message in enumerate(messages):
        parts = []
        for part in parts_of(message):
            if part.get("text"):
                parts.append({**part, "text": _MARKER.format(len(owners))})
                owners.append(index)
            else:
                parts.append({**part, "image": ""} if "image" in part else part)
        marked.append({**message, "content": parts})
    return marked, owners


def _alternating(messages: Sequence[Message], keeps_system: bool) -> list[Message]:
    """A later system message becomes the user's, and neighbours of one role become one message."""
    kept: list[Message] = []
    for message in messages:
        if message["role"] == "system" and not (keeps_system and (not kept or kept[-1]["role"] == "system")):
            message = {**message, "role": "user"}
        is_plain = message["role"] != "tool" and "tool_calls" not in message
        if is_plain and kept and kept[-1]["role"] == message["role"] and "tool_calls" not in kept[-1]:
            kept[-1] = {**kept[-1], "content": [*parts_of(kept[-1]), *parts_of(message)]}
        else:
            kept.append(message)
    return kept


def _with_system_joined(messages: Sequence[Message], lost: Collection[int]) -> list[Message] | None:
    """Each lost message joins the system message beside it, or the next user's. None if one cannot."""
    kept: list[Message] = []
    waiting: list[dict[str, Any]] = []
    lost = set(lost)
    for index, message in enumerate(messages):
        if index not in lost:
            if waiting and message["role"] in ("system", "user"):
                message, waiting = {**message, "content": [*waiting, *parts_of(message)]}, []
            kept.append(message)
        elif message["role"] != "system":
            return None
        elif kept and kept[-1]["role"] == "system":
            kept[-1] = {**kept[-1], "content": [*parts_of(kept[-1]), *parts_of(message)]}
        else:
            waiting += parts_of(message)
    return None if waiting else kept
