"""A checkpoint's chat template, rendered as transformers renders it, in a sandbox.

transformers' own renderer cannot be imported without torch, where torch is installed.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sharding.errors import InputError

Message = Mapping[str, Any]

# A template is a program, and fails as one.
_TEMPLATE_FAILURES = (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Chat:
    """A conversation that awaits the assistant's next message."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's own switches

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

    def options(self) -> dict[str, Any]:
        return {"documents": None, **self.variables, "tools": self.tools, "add_generation_prompt": True}


def chat_of(messages: Any, tools: Sequence[Mapping[str, Any]] | None = None) -> Chat:
    """From messages as OpenAI's API or transformers has them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("`messages` must be a list of at least one message")
    return Chat([_checked(it, f"messages[{place}]") for place, it in enumerate(messages)], tools)


def _checked(given: Any, name: str) -> Message:
    """As templates expect it: one text unless it has images, and its calls' arguments as objects."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"{name} must be an object with a `role` and a `content`")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    try:
        if calls := message.pop("tool_calls", None):
            message = {"content": "", **message, "tool_calls": list(map(_with_parsed_arguments, calls))}
    except (TypeError, LookupError, ValueError, RecursionError):
        raise InputError(f"each tool call of {name} needs a `function` whose `arguments` are JSON") from None
    content = message.get("content")
    if isinstance(content, list):
        parts = [_part(it, name) for it in content]
        is_text = all("text" in it for it in parts)
        return message | {"content": "\n".join(it["text"] for it in parts) if is_text else parts}
    if not isinstance(content, str):
        raise _wrong_content(name)
    return message


def _wrong_content(name: str) -> InputError:
    return InputError(f"the `content` of {name} must be a text, or parts of type `text` or `image_url`")


def _part(given: Any, name: str) -> dict[str, Any]:
    match given:
        case {"text": str(text)}:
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
    return {**call, "function": {**call["function"], "arguments": arguments}}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render(chat: Chat, templates: Mapping[str, str], special_tokens: Mapping[str, str], location: str) -> str:
    source = (chat.tools is not None and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise InputError(
            f"{location} has no chat template",
            hint="give a plain prompt, in the form that the model expects",
        )
    messages = [_normalized(message) for message in chat.messages]
    try:
        return _compiled(source).render({**special_tokens, **chat.options(), "messages": messages})
    except _TEMPLATE_FAILURES as error:
        raise InputError(
            f"the chat template of {location} failed: {error}",
            hint="change the messages, or give a plain prompt in the form that the model expects",
        ) from None


def _normalized(message: Message) -> Message:
    kept = {key: it for key, it in message.items() if it is not None}
    if said := [kept[key] for key in ("reasoning_content", "thinking", "reasoning") if key in kept]:
        return {"thinking": said[0], **kept, "reasoning_content": said[0]}
    return kept


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return environment.from_string(source)


def _to_json(value: Any, **options: Any) -> str:
    # Jinja's own filter would escape HTML.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
