"""A conversation, checked and in one form, from messages as OpenAI's API or transformers has them."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sharding.errors import InputError

Message = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Chat:
    """A conversation, and what else its template reads."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's own switches
    awaits_answer: bool = True
    continues: bool = False  # the answer goes on from the end of the last message

    @property
    def involves_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in message for message in self.messages)

    @property
    def images(self) -> list[bytes]:
        """The files, in the order of their parts."""
        contents = (it["content"] for it in self.messages if isinstance(it["content"], list))
        return [part["image"] for content in contents for part in content if "image" in part]

    @classmethod
    def asking(cls, text: str, system: str | None = None, images: Sequence[bytes] = ()) -> "Chat":
        parts = [*({"type": "image", "image": it} for it in images), {"type": "text", "text": text}]
        opening = [] if system is None else [{"role": "system", "content": system}]
        return cls([*opening, {"role": "user", "content": parts if images else text}])


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def functions_in(tools: Sequence[Any] | None) -> list[Mapping[str, Any]]:
    """transformers also takes a function by itself for a tool."""
    found = (tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping))
    return [it for it in found if isinstance(it, Mapping) and isinstance(it.get("name"), str)]


def chat_of(messages: Any, tools: Sequence[Mapping[str, Any]] | None = None) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("`messages` must be a list of at least one message")
    return Chat([_checked(it, f"messages[{place}]") for place, it in enumerate(messages)], tools)


def _checked(given: Any, name: str) -> Message:
    """As templates expect it: a known role in lower case, and its calls' arguments as objects."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"{name} must be an object with a `role` and a `content`")
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message["role"].strip().lower()) in (*ROLES, "developer"):
        message["role"] = "system" if role == "developer" else role
    try:
        if calls := message.pop("tool_calls", None):
            message = {"content": "", **message, "tool_calls": list(map(_with_parsed_arguments, calls))}
    except (TypeError, LookupError, ValueError, RecursionError):
        raise InputError(f"each tool call of {name} needs a `function` whose `arguments` are JSON") from None
    thoughts = [message.pop(key) for key in _REASONING_KEYS if isinstance(message.get(key), str)]
    if any(thoughts):
        message = {"content": "", **message, "reasoning_content": next(filter(None, thoughts))}
    content = message.get("content", message.get("refusal", "" if role == "assistant" else None))
    if isinstance(content, list):
        return message | {"content": [_part(it, name) for it in content] or ""}
    if not isinstance(content, str):
        raise _wrong_content(name)
    return message | {"content": content}


def _wrong_content(name: str) -> InputError:
    return InputError(f"the `content` of {name} must be a text, or parts of type `text` or `image_url`")


def _part(given: Any, name: str) -> dict[str, Any]:
    match given:
        case {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"image": bytes(file)}:
            return {"type": "image", "image": file}
        case {"image_url": {"url": str(url)} | str(url)}:
            head, _, data = url.partition(",")
            if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
                hint = "shardc fetches nothing; send `data:image/png;base64,...`"
                raise InputError(f"an image of {name} is not a data URL in base64", hint=hint)
            try:
                return {"type": "image", "image": base64.b64decode(data)}
            except ValueError as error:
                raise InputError(f"an image of {name} is not valid base64: {error}") from None
    raise _wrong_content(name)


def _with_parsed_arguments(call: Any) -> Any:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}
