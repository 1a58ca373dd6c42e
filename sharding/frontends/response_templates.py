"""transformers' parser of answers, for a checkpoint that has a `response_template`. It needs no torch."""

from typing import Any


def response_parser(template: dict[str, Any], prompt: str, tools: list[dict[str, Any]]) -> Any:
    """Raises `ValueError` for a template that transformers cannot read."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prompt, tools=tools)
