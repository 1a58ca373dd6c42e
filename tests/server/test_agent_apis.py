"""OpenAI's Responses, Anthropic's Messages and vLLM's tokenizing, over one scripted model."""

import json
from unittest.mock import Mock

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from sharding.errors import ShardcError
from sharding.runtime.server import limits
from tests.server.clients import KEY, eventually, fetch, opened
from tests.server.families import FAMILIES, write_family
from tests.server.puppets import serving_puppet
from tests.server.test_tools import ARGUMENTS, JSON, SCHEMA, TAGGED

SAID = f"<think>\nHm.\n</think>\n\nI will look.{TAGGED}"
HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"type": "function", "name": "rain", "parameters": SCHEMA, "strict": True}
ANTHROPIC = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
MESSAGE = {"model": "tiny", "max_tokens": 200, "messages": HELLO}
TOOL = {"name": "rain", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_family(folder := tmp_path_factory.mktemp("puppet"), FAMILIES["qwen3"])
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving_puppet(folder, context=1024, api_key=KEY, origins=["https://a.example"]) as served:
        yield served


def events_in(text):
    events = []
    for lines in text.split("\n\n")[:-1]:
        name, data = lines.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def response_to(served, said, **asked):
    """The stream's last response, whose events and fields are all that OpenAI's own types require."""
    served.puppet.script = said
    events = events_in(fetch(served.client, "responses", asked | {"stream": True})[1])
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    streamed = Response.model_validate(events[-1]["response"])
    whole = Response.model_validate_json(fetch(served.client, "responses", asked)[1])
    unlike = {"id", "call_id"}
    assert [it.model_dump(exclude=unlike) for it in whole.output] == [
        it.model_dump(exclude=unlike) for it in streamed.output
    ]
    assert [it["item"] for it in events if it["type"].endswith("item.done")] == events[-1]["response"][
        "output"
    ]
    return streamed


def test_responses_go_through_reasoning_a_call_and_its_result(served):
    asked = {"model": "tiny", "instructions": "Be brief", "tools": [FUNCTION, {"type": "web_search"}]}
    first = response_to(served, SAID, **asked, input="Hello")
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.arguments) == ("Hm.", "I will look.", JSON)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    served.puppet.script = "It is wet."
    with served.client.responses.stream(**asked, input=[*HELLO, *first.output, result]) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        second = stream.get_final_response()
    assert "".join(pieces) == second.output_text == "It is wet."
    assert served.puppet.heard.endswith(
        "<s>system:Be brief</s><s>user:Hello</s><s>assistant:<think>\nHm.\n</think>\n\nI will look."
        f'<tool_call>\n{{"name": "rain", "arguments": {JSON}}}\n</tool_call></s>'
        f"<s>tool {call.call_id}:wet</s><s>assistant:"
    )
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_a_free_form_tool_takes_a_text_also_within_a_namespace(served):
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "custom", "name": "patch"}],
        }
    ]
    said = '<tool_call>\n{"name": "files__patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    (call,) = response_to(served, said, input="Hello", tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "a\nb",
    )
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    served.client.responses.create(model="tiny", input=[*HELLO, call, result], tools=tools)
    assert said in served.puppet.heard


def test_a_response_is_held_to_a_format_and_says_when_it_is_cut(served):
    form = {"format": {"type": "json_schema", "name": "a", "schema": {"enum": ["wet"]}}}
    assert response_to(served, "<think>Hm</think>No", input="Hello", text=form).output_text == '"wet"'
    cut = response_to(served, "123456", input="Hello", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "123",
    )


def message_for(served, said, **asked):
    """It is put together from the stream as Anthropic's clients do, and must be the whole answer."""
    served.puppet.script = said
    start, *middle, last, stop = events_in(
        fetch(served.client, "messages", asked | {"stream": True}, ANTHROPIC)[1]
    )
    blocks = []
    for event in middle:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        for name, text in event.get("delta", {}).items():
            if name != "type":
                blocks[-1] |= (
                    {"input": json.loads(text)} if name == "partial_json" else {name: blocks[-1][name] + text}
                )
        assert event["index"] == len(blocks) - 1
    assert (stop, sum(it["type"] == "content_block_stop" for it in middle)) == (
        {"type": "message_stop"},
        len(blocks),
    )
    streamed = start["message"] | last["delta"] | {"content": blocks, "usage": last["usage"]}
    whole = json.loads(fetch(served.client, "messages", asked, ANTHROPIC)[1])
    assert [it | {"id": 0} for it in whole["content"]] == [it | {"id": 0} for it in blocks]
    assert (whole.keys(), whole["stop_reason"]) == (streamed.keys(), streamed["stop_reason"])
    return streamed


def test_messages_go_through_thinking_a_call_and_its_result(served):
    asked = MESSAGE | {"system": [{"type": "text", "text": "Be short"}], "tools": [TOOL]}
    first = message_for(served, SAID, **asked)
    thought, words, call = first["content"]
    assert (thought["thinking"], words["text"], call["input"]) == ("Hm.", "I will look.", ARGUMENTS)
    assert first["stop_reason"] == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [{"type": "text", "text": "wet"}]}
    turns = [{"role": "assistant", "content": first["content"]}, {"role": "user", "content": [result, words]}]
    asked["messages"] = HELLO + turns
    second = message_for(served, "Wet. Very", **asked, stop_sequences=["."])
    assert (second["stop_reason"], second["stop_sequence"]) == ("stop_sequence", ".")
    assert "<think>\nHm.\n</think>\n\nI will look.<tool_call>" in served.puppet.heard
    assert served.puppet.heard.endswith(f"<s>tool {call['id']}:wet</s><s>user:I will look.</s><s>assistant:")
    usage, counted = second["usage"], fetch(served.client, "messages/count_tokens", asked, ANTHROPIC)[1]
    assert usage["cache_read_input_tokens"] > 0
    assert json.loads(counted) == {"input_tokens": usage["input_tokens"] + usage["cache_read_input_tokens"]}


def test_a_message_may_be_begun_forced_or_cut(served):
    begun = message_for(
        served, " wet", **MESSAGE | {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}
    )
    assert (begun["content"][0]["text"], begun["stop_reason"]) == (" wet", "end_turn")
    assert served.puppet.heard.endswith("assistant:It is")
    tools = {"tools": [TOOL | {"input_schema": {}}], "tool_choice": {"type": "tool", "name": "rain"}}
    forced = message_for(served, "\n<think>Hm</think>No", **MESSAGE, **tools, temperature=0)
    assert [block["type"] for block in forced["content"]] == ["thinking", "tool_use"]
    assert message_for(served, "123", **MESSAGE | {"max_tokens": 2})["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("messages", {"messages": []}, 400, "length >= 1"),
        ("messages", MESSAGE | {"model": "other"}, 404, "not_found_error"),
        ("messages", MESSAGE | {"max_tokens": 4096}, 400, "prompt is too long"),
        ("messages", MESSAGE | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "`input_schema`"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, "`document`"),
        ("messages", {"messages": HELLO * (limits.MAX_MESSAGES + 1)}, 400, "messages are past"),
        ("messages/count_tokens", {"messages": HELLO, "system": "a" * 2**20}, 400, "past the limit"),
        ("messages/batches", {}, 404, "not_found_error"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "send the history"),
        ("responses", {"input": "a", "background": True}, 400, "`background` is not supported"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, 400, "input[0]"),
        ("responses", {"input": "a", "tools": [{"type": "file_search"}]}, 400, "`file_search`"),
        (
            "responses",
            {"input": "a", "tools": [FUNCTION | {"description": "a" * 2**19}]},
            400,
            "`tools` are past",
        ),
        ("responses", {"input": [[]] * 200_000}, 400, "lists and objects are past"),
        ("responses", {"input": HELLO * (limits.MAX_ITEMS + 1)}, 400, "items and tools are past"),
        ("messages", {"messages": HELLO * (limits.MAX_ITEMS + 1)}, 400, "blocks and tools are past"),
        ("/tokenize", {}, 400, "either `prompt` or `messages`"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, 400, "past the limit"),
        ("/detokenize", {"tokens": [-1]}, 400, "outside the vocabulary"),
        ("/detokenize", {"tokens": [1] * 200_000}, 400, "tokens are past"),
        ("rerank", {"query": "a", "documents": ["b"]}, 400, "ranks no documents"),
    ],
)
def test_a_bad_request_gets_the_error_of_its_api(served, path, body, status, words):
    found, text = fetch(served.client, path, body)
    assert (found, words in text) == (status, True), text
    assert (json.loads(text).get("type") == "error") == path.startswith("messages")
    eventually(lambda: served.api._admission.answers == served.api._admission.bytes == 0)


def test_text_and_chats_are_tokenized_as_the_model_gets_them(served):
    def post(path, **body):
        return json.loads(fetch(served.client, path, body)[1])

    tokens = served.puppet.tokenizer.loaded("the 語" * 400).input_ids
    found = post("/tokenize", prompt="the 語" * 400, return_token_strs=True)
    assert (found["tokens"], found["count"], found["max_model_len"]) == (tokens, len(tokens), 1024)
    assert found["token_strs"] == served.puppet.tokenizer.loaded.convert_ids_to_tokens(tokens)
    chat = post("/tokenize", messages=HELLO)["tokens"]
    assert post("/detokenize", tokens=chat) == {"prompt": "<s>user:Hello</s><s>assistant:"}


def test_every_route_but_two_needs_the_key(served):
    paths = [
        "models",
        "responses",
        "messages",
        "messages/count_tokens",
        "rerank",
        "/v2/rerank",
        "/tokenize",
        "/detokenize",
    ]
    for path in paths:
        assert fetch(served.client, path, None if path == "models" else {}, {"x-api-key": "wrong"})[0] == 401
    assert [fetch(served.client, path, headers={})[0] for path in ("/health", "/metrics")] == [200, 200]


def test_only_the_named_origins_may_call_from_a_browser(served, folder):
    def allowed(client, origin, method="OPTIONS"):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        with opened(client, "messages", None, headers, method) as response:
            return response.status, response.headers["Access-Control-Allow-Origin"]

    assert allowed(served.client, "https://a.example") == (200, "https://a.example")
    assert allowed(served.client, "https://a.example", "POST") == (401, "https://a.example")
    assert allowed(served.client, "https://b.example") == (400, None)
    with serving_puppet(folder) as closed:
        assert allowed(closed.client, "https://a.example") == (405, None)


@pytest.mark.parametrize("path", ["responses", "messages"])
def test_a_stream_counts_until_its_client_leaves_and_ends_in_its_own_error(folder, path, monkeypatch):
    body = {"input" if path == "responses" else "messages": HELLO, "stream": True}
    with serving_puppet(folder, context=2**16, max_requests=1) as served:
        served.puppet.script, service = "1" * 2**16, served.api._model.service
        with opened(served.client, path, body) as response:
            assert response.readline().startswith(b"event: ")
            with pytest.raises(openai.RateLimitError):
                served.client.responses.create(model="tiny", input="Hello")
        eventually(lambda: not service.engine.is_busy and not served.api._admission.answers)
        with opened(served.client, path, body) as response:
            monkeypatch.setattr(service.engine, "step", Mock(side_effect=ShardcError("device 1 failed")))
            last = events_in(response.read().decode())[-1]
        assert last.get("response", last)["error"]["message"] == "device 1 failed"
