"""A request to Anthropic's Messages API, as a chat."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sharding.runtime.server.bodies import (
    Body,
    ChatBody,
    Count,
    Effort,
    Function,
    JsonSchema,
    ResponseFormat,
    Share,
    Stop,
    Tool,
)
from sharding.runtime.server.chats import thinking_switches
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.limits import check_items

Blocks = str | list[dict[str, Any]]


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class MessagesBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: Blocks = ""
    max_tokens: Count | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: _Choice = msgspec.field(default_factory=_Choice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=32)] = msgspec.field(default_factory=list)
    temperature: Share | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    cache_salt: str | None = None

    def as_chat(self) -> ChatBody:
        blocks = sum(max(1, len(it.content)) if isinstance(it.content, list) else 1 for it in self.messages)
        check_items(blocks + len(self.tools), "blocks and tools", "messages")
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        for place, message in enumerate(self.messages):
            messages += _translated(message, f"messages[{place}]")
        form, choice = self.output_config.format or self.output_format, self.tool_choice
        chosen: Any = {"any": "required", "tool": Tool(Function(choice.name))}.get(choice.type, choice.type)
        switches = thinking_switches(self.thinking.type != "disabled") if self.thinking else {}
        return ChatBody(
            messages=messages,
            tools=list(map(_function, self.tools)),
            tool_choice=chosen,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=ResponseFormat("json_schema", JsonSchema(form.schema)) if form else None,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=switches | self.chat_template_kwargs,
            continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            stop=self.stop_sequences,
            **{name: getattr(self, name) for name in _AS_GIVEN},
        )


_AS_GIVEN = ("max_tokens", "temperature", "top_p", "top_k", "stream", "cache_salt")


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" not in tool:
        name = str(tool.get("name"))[:100]
        raise Refusal(f"the tool `{name}` has no `input_schema`; only the client's own tools work", "tools")
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {
        "type": "function",
        "function": {names[key]: tool[key] for key in names if tool.get(key) is not None},
    }


def _translated(message: _Message, name: str) -> list[dict[str, Any]]:
    """The results of tools are messages of their own, before the rest."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, parts, calls, thoughts = [], [], [], []
    for block in message.content:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                given = block.get("content") or ""
                content = [_part(it, name) for it in given] if isinstance(given, list) else given
                results.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"type": "tool_use", "id": str(id), "name": str(function), "input": dict(arguments)}:
                calls.append(
                    {"id": id, "type": "function", "function": {"name": function, "arguments": arguments}}
                )
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(_part(block, name))
    own: dict[str, Any] = {"role": message.role, "content": parts, "reasoning_content": "\n".join(thoughts)}
    own |= {"tool_calls": calls} if calls else {}
    return [*results, own] if parts or calls or not results else results


def _part(block: Any, name: str) -> dict[str, Any]:
    match block:
        case {"type": "text", "text": str(text)} | {
            "type": "document",
            "source": {"type": "text", "data": str(text)},
        }:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:;base64,{data}"}
    kind = str(block.get("type") if isinstance(block, dict) else None)[:100]
    wanted = "send text, images in base64, thinking, tool_use and tool_result, each with all its fields"
    raise Refusal(f"cannot use a block of type `{kind}` in {name}; {wanted}", "messages")
