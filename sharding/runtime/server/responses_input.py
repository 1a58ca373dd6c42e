"""A request to OpenAI's Responses API, as a chat. Nothing is stored, so each brings its whole history."""

import json
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from sharding.runtime.server.bodies import (
    Allowed,
    AllowedTools,
    Body,
    ChatBody,
    Count,
    Effort,
    Function,
    JsonSchema,
    ResponseFormat,
    Share,
    Temperature,
    Tool,
)
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.limits import check_items

_FREE_FORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    max_output_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    previous_response_id: str | None = None
    conversation: Any = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    cache_salt: str | None = None

    def as_chat(self) -> ChatBody:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise Refusal(
                    f"`{name}` needs a stored response, and none is kept; send the history as `input`", name
                )
        if "message.output_text.logprobs" in self.include:
            raise Refusal("log-probabilities come only from /v1/chat/completions", "include")
        form = self.text.format or _Format()
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        check_items(len(items) + len(self.tools), "items and tools", "input")
        return ChatBody(
            messages=opening + _messages(items),
            tools=[tool.as_function for tool in self.offered().values()],
            tool_choice=_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=ResponseFormat(
                form.type, None if form.schema is None else JsonSchema(form.schema)
            ),
            reasoning_effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
            **{name: getattr(self, name) for name in _AS_GIVEN},
        )

    def offered(self) -> dict[str, "Offered"]:
        """By the name that the model sees. Tools that OpenAI would run itself are left out."""
        found: dict[str, Offered] = {}
        for tool in self.tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    found |= {_full_name(it.tool, namespace): it for it in _offered(members, namespace)}
                case _:
                    found |= {_full_name(it.tool, None): it for it in _offered([tool], None)}
        return found


_AS_GIVEN = ("temperature", "top_p", "top_k", "seed", "stream", "chat_template_kwargs", "cache_salt")


class Offered(NamedTuple):
    """A tool of the client's. A free-form one is a function of one text, `input`."""

    tool: dict[str, Any]
    namespace: str | None

    @property
    def is_free_form(self) -> bool:
        return bool(self.tool["type"] == "custom")

    @property
    def as_function(self) -> dict[str, Any]:
        function = {"name": _full_name(self.tool, self.namespace)}
        given = ("description",) if self.is_free_form else ("description", "parameters", "strict")
        fields = {key: self.tool[key] for key in given if self.tool.get(key) is not None}
        if self.is_free_form:
            fields["parameters"] = _FREE_FORM
            match self.tool.get("format"):
                case {"type": "grammar", "definition": str(definition)}:
                    told = f"{fields.get('description', '')}\n`input` follows this grammar:\n{definition}"
                    fields["description"] = told.strip()
        return {"type": "function", "function": function | fields}


def _offered(tools: list[Any], namespace: str | None) -> list[Offered]:
    found = []
    for tool in tools:
        match tool:
            case {"type": "function" | "custom", "name": str()}:
                found.append(Offered(tool, namespace))
            case {"type": str(kind)} if kind.startswith("web_search"):
                pass  # Codex offers it unasked
            case _:
                kind = str(tool.get("type") if isinstance(tool, dict) else None)[:100]
                raise Refusal(
                    f"a tool needs a `name` and the type `function` or `custom`, not `{kind}`", "tools"
                )
    return found


def _full_name(named: dict[str, Any], namespace: Any) -> str:
    return f"{namespace}__{named['name']}" if namespace else str(named["name"])


def _choice(given: Any) -> Any:
    match given:
        case str():
            return given
        case {"type": "function" | "custom", "name": str()}:
            return Tool(Function(_full_name(given, given.get("namespace"))))
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            named = [it for it in map(_choice, tools) if isinstance(it, Tool)]
            return AllowedTools(Allowed(mode, named))
    raise Refusal(
        "`tool_choice` must be `auto`, `none`, `required`, or name the client's own tools", "tool_choice"
    )


def _messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The reasoning, words and calls of one turn are items of their own, and become one message.

    A chat knows a part by its fields, so it takes `input_text` and `input_image` as they are.
    """
    messages: list[dict[str, Any]] = []

    def turn(begins: bool = False) -> dict[str, Any]:
        if begins or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for place, item in enumerate(items):
        match {"type": "message", **item}:
            case {"type": "message", "role": "assistant", "content": str() | list() as content}:
                turn()["content"] += [{"text": content}] if isinstance(content, str) else content
            case {"type": "message", "role": str(role), "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                said = turn(begins=bool(messages and messages[-1].get("content")))
                said["reasoning_content"] = _texts(item.get("content")) or _texts(item.get("summary"))
            case {"type": "function_call", "name": str(), "arguments": str(arguments)}:
                turn().setdefault("tool_calls", []).append(_call(item, arguments))
            case {"type": "custom_tool_call", "name": str(), "input": str(text)}:
                turn().setdefault("tool_calls", []).append(_call(item, json.dumps({"input": text})))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case _:
                kind = str(item.get("type", "message"))[:100]
                wanted = (
                    "send whole messages, reasoning, calls of functions or custom tools, and their outputs"
                )
                raise Refusal(f"cannot use input[{place}], of type `{kind}`; {wanted}", "input")
    return messages


def _call(item: dict[str, Any], arguments: str) -> dict[str, Any]:
    function = {"name": _full_name(item, item.get("namespace")), "arguments": arguments}
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _texts(parts: Any) -> str:
    listed = parts if isinstance(parts, list) else ()
    return "\n".join(it["text"] for it in listed if isinstance(it, dict) and isinstance(it.get("text"), str))
