"""What a client may ask. A parameter that is not known here, or as harmless, is refused."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sharding.errors import did_you_mean
from sharding.runtime.server.admission import VALUE_BYTES, Lease
from sharding.runtime.server.failures import Refusal
from sharding.runtime.server.limits import checked_value_count

Count = Annotated[int, Meta(ge=0)]
TokenId = Annotated[int, Meta(ge=-(2**62), le=2**62)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Likeliest = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
KeptTokens = Annotated[int, Meta(ge=-1)]  # -1 is as many as fit
Prompts = str | list[Any]  # a text or token ids, or a list of either

_HARMLESS = {
    "cache_control",
    "client_metadata",
    "context_management",  # it lets a server shorten the history, which this one never does
    "max_tool_calls",  # of tools that the server would run
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}
# Not supported, but for this value.
_NEUTRAL = {
    "background": False,
    "best_of": 1,
    "modalities": ["text"],
    "suffix": "",
    "timestamp_granularities[]": "segment",
    "top_logprobs": 0,
    "truncation": "disabled",
}


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Prediction(Struct):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(it.text for it in self.content)


class Generating(Body, kw_only=True):
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] = []
    ignore_eos: bool = False
    seed: int | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=256)] = []
    min_tokens: Count | None = None
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    truncate_prompt_tokens: KeptTokens | None = None


class TextBody(Generating, kw_only=True):
    prompt: Prompts
    echo: bool = False
    logprobs: Likeliest | None = None


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: Allowed


class ChatBody(Generating, kw_only=True):
    messages: list[Any]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class EmbeddingBody(Body, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = True
    truncate_prompt_tokens: KeptTokens | None = None


class TranscriptionBody(Body, kw_only=True):
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"


B = TypeVar("B", bound=Body)


def parse_body(data: bytearray, kind: type[B], lease: Lease) -> B:
    lease.reserve(len(data) + VALUE_BYTES * checked_value_count(data))
    try:
        found = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"the body is not a JSON object: {error}") from None
    return checked_body(found, kind)


def checked_body(found: dict[str, Any], kind: type[B], strict: bool = True) -> B:
    """A form has only texts, so it is not read strictly."""
    given = {}
    for name, value in found.items():
        if value in (None, _NEUTRAL.get(name)) or name in _HARMLESS:
            continue
        if name not in kind.__struct_fields__:
            hint = None if name in _NEUTRAL else did_you_mean(name[:100], kind.__struct_fields__)
            message = f"`{name[:100]}` is not supported; {hint or 'leave it out'}"
            raise Refusal(message, name, code="unsupported_parameter")
        given[name] = value
    try:
        return msgspec.convert(given, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
        raise Refusal(str(error), named[1] if named else None) from None


def count_of(prompts: Prompts) -> int:
    """Without looking at them all."""
    return len(prompts) if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list) else 1


def listed(prompts: Prompts, param: str) -> Sequence[str | list[int]]:
    if isinstance(prompts, str):
        return [prompts]
    if prompts and all(isinstance(it, str) for it in prompts):
        return prompts
    try:
        rows = prompts if prompts and isinstance(prompts[0], list) else [prompts]
        return msgspec.convert(rows, list[list[TokenId]])
    except msgspec.ValidationError:
        raise Refusal(f"`{param}` must be a text or token ids, or a list of either", param) from None
