"""The files that `run` takes its prompts from, and `serve` a chat template."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import jinja2
import msgspec
from jinja2.ext import loopcontrols

from sharding.errors import InputError, Position
from sharding.files import decode_text
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.processor import Prompt

STDIN = "-"
MAX_IMAGE_BYTES, MAX_TEMPLATE_BYTES = 2**28, 2**22
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_LINE_FORMS = 'a line is "text", {"prompt": "text"}, {"tokens": [1, 2]} or {"messages": [...]}'
_CHAT_FORM = 'write [{"role": "user", "content": "Hello"}]'


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    tokens: list[int] | None = None
    messages: list[Any] | None = None


class _Conversation(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[Any]
    tools: list[dict[str, Any]] | None = None


class _Template(msgspec.Struct):
    chat_template: str


def read_prompts(name: str) -> list[Prompt]:
    """JSON lines, or one JSON document that is written over several lines."""
    text = _read(name)
    prompts = _of_document(text, name) if _spans_lines(text) else _of_lines(text, name)
    if not prompts:
        raise InputError(f"--prompts {name} holds no prompt", hint=_LINE_FORMS)
    return prompts


def _spans_lines(text: str) -> bool:
    """Whether the first line begins a value that later lines end."""
    first, _, rest = text.strip().partition("\n")
    if not rest or _is_json(first):
        return False
    return first.strip() in ("[", "{") or _is_json(text)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _of_lines(text: str, name: str) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                prompts += _prompts_in(msgspec.json.decode(line))
        except (msgspec.DecodeError, RecursionError, InputError) as error:
            at = Position("stdin" if name == STDIN else name, number, 1, len(line), line)
            raise InputError(f"this line is not a prompt: {error}", at=at, hint=_LINE_FORMS) from None
    return prompts


def _of_document(text: str, name: str) -> list[Prompt]:
    try:
        return _prompts_in(json.loads(text))
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        at = Position("stdin" if name == STDIN else name, error.lineno, error.colno, 1, line)
        raise InputError(f"this is not valid JSON: {error.msg}", at=at, hint=_LINE_FORMS) from None
    except (ValueError, RecursionError, InputError) as error:
        number, line = next(it for it in enumerate(text.split("\n"), start=1) if it[1].strip())
        at = Position("stdin" if name == STDIN else name, number, 1, len(line), line)
        raise InputError(f"what begins here is not a prompt: {error}", at=at, hint=_LINE_FORMS) from None


def _prompts_in(value: Any) -> list[Prompt]:
    """An array of ids or of messages is one prompt. Any other is a list of prompts."""
    if (
        not isinstance(value, list)
        or any(type(it) is int or _is_message(it) for it in value[:1])
        or not value
    ):
        return [_prompt(value)]
    prompts = []
    for number, item in enumerate(value, start=1):
        try:
            prompts.append(_prompt(item))
        except InputError as error:
            raise InputError(f"in item {number}, {error.message}") from None
    return prompts


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "content" in value)


def read_messages(name: str) -> Chat:
    text = _read(name)
    try:
        found = msgspec.json.decode(text, type=list[Any] | _Conversation)
        return chat_of(found) if isinstance(found, list) else chat_of(found.messages, found.tools)
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"--messages {name} is not a conversation: {error}", hint=_CHAT_FORM) from None


def read_template(path: Path) -> str:
    """A chat template: Jinja, or a JSON file that has it as `chat_template`."""
    with opened(path) as file:
        data = file.read(MAX_TEMPLATE_BYTES + 1)
    try:
        text = decode_text(data).replace("\r\n", "\n")
        with suppress(msgspec.DecodeError, RecursionError):
            text = msgspec.json.decode(text, type=_Template).chat_template
        if len(data) > MAX_TEMPLATE_BYTES or "messages" not in text:
            hint = f"give a Jinja file of at most {MAX_TEMPLATE_BYTES:,} bytes that reads `messages`"
            raise InputError(f"{path} is not a chat template", hint=hint)
        # transformers' own tag is a block like any other.
        jinja2.Environment(extensions=[loopcontrols]).parse(_GENERATION.sub(r"\1with", text))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text: {error.reason}", hint="save it as UTF-8") from None
    except jinja2.TemplateSyntaxError as error:
        line = text.split("\n")[error.lineno - 1]
        at = Position(str(path), error.lineno, 1, len(line), line)
        raise InputError(f"this is not valid Jinja: {error.message}", at=at) from None
    return text


def opened(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_image(path: Path) -> bytes:
    with opened(path) as file:
        if len(data := file.read(MAX_IMAGE_BYTES + 1)) > MAX_IMAGE_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_IMAGE_BYTES:,} bytes", hint="scale it down")
    return data


def _prompt(value: Any) -> Prompt:
    try:
        line: str | list[Any] | _Line = msgspec.convert(value, str | list[Any] | _Line)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    if isinstance(line, str):
        return line
    if isinstance(line, list):
        return line if all(type(it) is int for it in line) else chat_of(line)
    given = [it for it in (line.prompt, line.tokens, line.messages) if it is not None]
    if len(given) != 1:
        raise InputError("it needs exactly one of `prompt`, `tokens` and `messages`")
    return given[0] if line.messages is None else chat_of(line.messages)


def _read(name: str) -> str:
    try:
        return decode_text(sys.stdin.buffer.read() if name == STDIN else Path(name).read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not text: {error.reason}", hint="save it as UTF-8") from None
