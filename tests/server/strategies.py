"""Requests that are mostly well formed, so that they get past the first check and reach the later ones."""

import json

import jsonschema
from hypothesis import strategies as st


def one_of(*values):
    return st.sampled_from(values)


_EDGES = [0, 1, -1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**64, 10**400, 0.5, 1e-320, 1.7e308, -1e-9]
numbers = st.integers(-2, 120) | one_of(*_EDGES)
texts = (
    st.text(max_size=8)
    | st.text('ab "\\[]{},:\n', max_size=12)
    | one_of("", "</s>", "\0", "\ufffd", "{{ a }}")
)
anything = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def mostly(usual):
    return st.integers(0, 19).flatmap(lambda draw: anything if draw == 19 else usual)


def objects(required, /, **optional):
    return st.fixed_dictionaries(
        {key: mostly(value) for key, value in required.items()},
        optional={key: mostly(value) for key, value in optional.items()},
    )


def few(items, least=1):
    return st.lists(mostly(items), min_size=least, max_size=3)


def _schemas_over(inner):
    names = one_of("a", "b", "minimum", "const", 'é"')
    counts = st.integers(0, 3) | one_of(2**31, 2**63)
    return st.one_of(
        objects(
            {"type": one_of("array"), "items": inner},
            minItems=counts,
            maxItems=counts,
            prefixItems=few(inner),
        ),
        objects(
            {"type": one_of("object"), "properties": st.dictionaries(names, inner, max_size=3)},
            required=st.lists(names, unique=True),
            additionalProperties=st.booleans() | inner,
        ),
        objects({"patternProperties": st.dictionaries(_patterns, inner, max_size=2)}, maxProperties=counts),
        st.dictionaries(one_of("anyOf", "allOf", "oneOf"), few(inner), min_size=1, max_size=1),
    )


_patterns = one_of("^a+$", "^[0-9]{3}$", "(", "^(a|b)*c$", "(?=a)", "^a{9999999999}$", "")
_lengths = st.integers(0, 4) | numbers
DEFINITIONS = {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "flag": {"type": "boolean"}}
schemas = st.recursive(
    st.one_of(
        objects(
            {"type": one_of("integer", "number")}, minimum=numbers, maximum=numbers, exclusiveMinimum=numbers
        ),
        objects({"type": one_of("integer"), "multipleOf": numbers}, exclusiveMaximum=numbers),
        objects({"type": one_of("string")}, minLength=_lengths, maxLength=_lengths, pattern=_patterns),
        objects({"format": one_of("date", "uuid", "other")}, type=few(one_of("string", "null", "other"))),
        objects({"enum": few(anything, 0)}),
        objects({"const": anything}),
        st.fixed_dictionaries(
            {"$ref": one_of("#", "#/$defs/tree", "#/$defs/flag", "#/none", "#/$defs", "#%")}
        ),
        st.dictionaries(one_of("not", "title", "$anchor", "x-guidance", "uniqueItems"), anything, max_size=1),
    ),
    _schemas_over,
    max_leaves=4,
)


def can_be_validated(schema):
    """jsonschema takes only valid schemas, and never returns from one that is its own reference."""
    text = json.dumps(schema)
    is_valid = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(schema)
    return is_valid and '"$ref": "#"' not in text


_shares = st.floats(0, 1)
_GENERATING = {
    "model": one_of("tiny"),
    "n": st.integers(1, 3),
    "stream": st.booleans(),
    "stream_options": objects({}, include_usage=st.booleans()),
    "stop": texts | few(texts),
    "seed": numbers,
    "temperature": st.floats(0, 2),
    "top_p": _shares,
    "min_p": _shares,
    "top_k": st.integers(-1, 2**70),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(1e-6, 1e6),
    "logit_bias": st.dictionaries(st.integers(0, 101) | one_of(2**70, -1), st.floats(-100, 100), max_size=2),
    "response_format": objects({"type": one_of("text", "json_object")}),
}
_new_tokens = st.integers(0, 4)
_prompts = texts | few(st.integers(0, 101))
completions = objects(
    {"prompt": _prompts | few(_prompts)},
    **_GENERATING,
    max_tokens=_new_tokens,
    echo=st.booleans(),
    logprobs=st.integers(0, 20),
)
embeddings = objects(
    {"input": _prompts | few(_prompts)},
    encoding_format=one_of("float", "base64"),
    dimensions=one_of(48, 48, 0),
    truncate=st.booleans(),
)

_urls = one_of("data:image/png;base64,AAAA", "data:;base64,é", "data:", "")
_parts = objects({"type": one_of("text"), "text": texts}) | objects(
    {"image_url": _urls | objects({"url": _urls})}
)
_arguments = anything.map(json.dumps) | one_of('"\\ud800"', "[" * 2000, "9" * 5000, "NaN")
_calls = objects({"function": objects({"name": texts, "arguments": _arguments})}, id=texts)
_messages = objects(
    {"role": one_of("user", "assistant", "system", "developer", "tool"), "content": texts | few(_parts)},
    tool_calls=few(_calls),
    reasoning_content=texts,
)
_tools = objects({"type": one_of("function"), "function": objects({"name": texts}, strict=st.booleans())})
_switches = one_of("enable_thinking", "bos_token", "documents", "self", "tokenize", "conversation", "range")
_asking = {"messages": few(_messages), "max_tokens": _new_tokens}
chats = st.one_of(
    objects(_asking, **_GENERATING, logprobs=st.booleans()),
    objects(
        _asking, logprobs=one_of(True), top_logprobs=st.integers(0, 20), max_completion_tokens=_new_tokens
    ),
    objects(_asking | {"chat_template_kwargs": st.dictionaries(_switches | texts, anything, max_size=2)}),
    objects(_asking | {"tools": few(_tools)}, tool_choice=one_of("none", "auto", "required") | _tools),
)


@st.composite
def damaged(draw, documents, bits):
    data = draw(documents)
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(bits | st.binary(max_size=2)) + data[at + draw(one_of(0, 1, 5, 1000)) :]
    return data


_JSON_BITS = one_of(
    b"\xef\xbb\xbf", b"\\ud800", b"\\", b'"', b"[" * 200, b"1e999", b"9" * 5000, b"NaN", b"\xff"
)
_bodies = completions | chats | embeddings
damaged_bodies = damaged(_bodies.map(lambda body: json.dumps(body).encode()), _JSON_BITS)

CHUNKED = (
    b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"
)
HTTP_BITS = one_of(
    b"\r\n", b"%ff", b"\xff", b"9" * 5000, b"\r\nExpect: 100-continue", b"\r\nUpgrade: h2c", b"/../"
)


def _form(parts):
    head = b"--cut\r\nContent-Disposition: form-data; name="
    return b"".join(b"%b%b\r\n\r\n%b\r\n" % (head, name, value) for name, value in parts) + b"--cut--\r\n"


_names = one_of(
    b'"language"', b'"temperature"', b'"response_format"', b'"model"', b'"file"', b'"model"; filename=a'
)
_fields = st.lists(st.tuples(_names, one_of(b"", b"0.5", b"nan", b"text", b"tiny", b"\xff")), max_size=2)
forms = damaged(_fields.map(lambda fields: _form([*fields, (b'"file"; filename="a"', b"RIFF")])), HTTP_BITS)
_endings = ["; boundary=cut; charset=" + name for name in ("utf-8", "utf-16", "idna", "hex", "none")]
form_types = one_of(*_endings, "", "; boundary=", "; boundary=" + "a" * 999, "; boundary*=\xff'").map(
    "multipart/form-data".__add__
)

_names = one_of("f", "g", "")
_text_blocks = objects({"type": one_of("text", "input_text"), "text": texts})
_items = st.one_of(
    objects({"role": one_of("user", "assistant", "developer"), "content": texts | few(_text_blocks)}),
    objects({"type": one_of("reasoning")}, content=few(_text_blocks), summary=few(_text_blocks)),
    objects({"type": one_of("function_call"), "name": _names, "arguments": _arguments}, call_id=texts),
    objects({"type": one_of("custom_tool_call"), "name": _names, "input": texts}, namespace=texts),
    objects({"type": one_of("function_call_output"), "output": texts | few(_text_blocks)}, call_id=texts),
)
_responses = objects(
    {"input": texts | few(_items), "max_output_tokens": _new_tokens},
    instructions=texts,
    stream=st.booleans(),
    tools=few(
        objects({"type": one_of("function", "custom"), "name": _names}, description=texts, format=anything)
    ),
    tool_choice=one_of("none", "auto")
    | objects({"type": one_of("allowed_tools"), "mode": one_of("auto"), "tools": few(anything)}),
    reasoning=objects({}, effort=one_of("none", "high")),
)
_blocks = st.one_of(
    _text_blocks,
    objects({"type": one_of("thinking"), "thinking": texts}),
    objects({"type": one_of("tool_use"), "id": texts, "name": _names, "input": objects({}, a=anything)}),
    objects({"type": one_of("tool_result"), "tool_use_id": texts}, content=texts | few(_text_blocks)),
    objects({"type": one_of("image"), "source": objects({"type": one_of("base64"), "data": texts})}),
)
_anthropic = objects(
    {
        "messages": few(objects({"role": one_of("user", "assistant"), "content": texts | few(_blocks)})),
        "max_tokens": _new_tokens,
    },
    system=texts | few(_text_blocks),
    stream=st.booleans(),
    tools=few(objects({"name": _names, "input_schema": objects({})})),
    stop_sequences=few(texts),
)
agents = st.one_of(
    st.tuples(one_of("responses"), _responses),
    st.tuples(one_of("messages", "messages/count_tokens"), _anthropic),
    st.tuples(one_of("/tokenize"), objects({}, prompt=texts, messages=few(_items), tools=few(anything))),
    st.tuples(one_of("/detokenize"), objects({"tokens": few(numbers)})),
)
