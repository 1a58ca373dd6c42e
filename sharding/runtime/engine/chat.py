"""A checkpoint's chat template, rendered as transformers renders it, in a sandbox."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.files import decode_text

# A template is a program, and fails as one.
_TEMPLATE_FAILURES = (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError)
_WITHOUT = "leave out --chat, and give the prompt in the form that the model expects"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def special_tokens(files: SideFiles) -> dict[str, str]:
    """By role, such as `eos_token`."""
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    tokens = {name: it.get("content") if isinstance(it, dict) else it for name, it in settings.items()}
    return {
        name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)
    }


def as_chat(files: SideFiles, prompts: list[str]) -> list[str]:
    """Each prompt as a user's message, followed by the start of the assistant's."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    variables = {**special_tokens(files), "add_generation_prompt": True, "tools": None, "documents": None}
    source = _template(files)
    try:
        template = environment.from_string(source)
        return [template.render(variables, messages=[{"role": "user", "content": it}]) for it in prompts]
    except _TEMPLATE_FAILURES as error:
        raise InputError(f"the chat template of {files.location} failed: {error}", hint=_WITHOUT) from None


def _template(files: SideFiles) -> str:
    if path := files.path("chat_template.jinja"):
        return decode_text(path.read_bytes(), "replace").replace("\r\n", "\n")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = files.json(name).get("chat_template")
        if isinstance(template, list):
            named = {it.get("name"): it.get("template") for it in template if isinstance(it, dict)}
            template = named.get("default")
        if isinstance(template, str):
            return template
    raise InputError(f"{files.location} has no chat template", hint=_WITHOUT)


def _to_json(value: Any, **options: Any) -> str:
    # Jinja's own filter would escape HTML.
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
