"""The files that `run` takes its prompts from."""

import sys
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from sharding.errors import InputError, Position
from sharding.files import decode_text
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.processor import Prompt

STDIN = "-"
MAX_IMAGE_BYTES = 2**28
_LINE_FORMS = 'a line is "text", {"prompt": "text"}, {"tokens": [1, 2]} or {"messages": [...]}'
_CHAT_FORM = 'write [{"role": "user", "content": "Hello"}]'


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    tokens: list[int] | None = None
    messages: list[Any] | None = None


class _Conversation(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[Any]
    tools: list[dict[str, Any]] | None = None


def read_prompts(name: str) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(_read(name).split("\n"), start=1):
        try:
            if line.strip():
                prompts.append(_prompt(msgspec.json.decode(line, type=str | list[Any] | _Line)))
        except (msgspec.DecodeError, RecursionError, InputError) as error:
            at = Position("stdin" if name == STDIN else name, number, 1, len(line), line)
            raise InputError(f"this line is not a prompt: {error}", at=at, hint=_LINE_FORMS) from None
    if not prompts:
        raise InputError(f"--prompts {name} holds no prompt", hint=_LINE_FORMS)
    return prompts


def read_messages(name: str) -> Chat:
    text = _read(name)
    try:
        found = msgspec.json.decode(text, type=list[Any] | _Conversation)
        return chat_of(found) if isinstance(found, list) else chat_of(found.messages, found.tools)
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"--messages {name} is not a conversation: {error}", hint=_CHAT_FORM) from None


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


def _prompt(line: str | list[Any] | _Line) -> Prompt:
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
