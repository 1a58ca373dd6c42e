"""Any input gets an answer or a 4xx."""

import json
import logging
import re
from contextlib import suppress
from unittest.mock import AsyncMock, Mock

import jsonschema
import pytest
from hypothesis import event
from hypothesis import strategies as st

from sharding.runtime.server import limits
from sharding.runtime.server.app import Api, Policy
from sharding.runtime.server.failures import json_response
from sharding.runtime.server.transcriptions import Transcriptions
from tests.server import strategies
from tests.server.clients import connected, fetch, posted, running, serving_here
from tests.server.fuzzing import answer_to, fuzzed


@pytest.fixture(scope="module")
def client(bundle):
    with serving_here(bundle) as (_, client):
        yield client


@pytest.fixture(autouse=True)
def errors():
    """What would be a traceback in the server's log."""
    records, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: records.append(handler.format(record))
    loggers = [logging.getLogger(name) for name in ("uvicorn", "asyncio", "sharding")]
    for logger in loggers:
        logger.addHandler(handler)
    yield records
    for logger in loggers:
        logger.removeHandler(handler)
    assert not records


@fuzzed(150, strategies.completions)
def test_completions(client, body):
    answer_to(client, "completions", body)


@fuzzed(150, strategies.chats)
def test_chats(client, body):
    answer_to(client, "chat/completions", body)


@fuzzed(100, strategies.agents)
def test_the_other_apis(client, request_):
    status, text = fetch(client, *request_)
    event(f"status {status}")
    assert status == 200 or 400 <= status < 500, text
    assert not re.search("server_error|api_error", text)


@fuzzed(100, st.sampled_from(["completions", "chat/completions", "embeddings"]), strategies.damaged_bodies)
def test_damaged_bodies(client, path, data):
    answer_to(client, path, data)


@pytest.mark.sweep
@fuzzed(40, strategies.schemas, st.booleans())
def test_a_finished_answer_fits_its_schema(client, schema, is_call):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 60, "seed": 0}
    body["logit_bias"] = {"2": 5, "67": 5, "90": 3, "96": 3}  # towards an end
    if is_call:
        schema = {
            "type": "object",
            "properties": {"a": schema},
            "required": ["a"],
            "$defs": strategies.DEFINITIONS,
        }
        body |= {
            "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
            "tool_choice": "required",
        }
    else:
        schema = schema | {"$defs": strategies.DEFINITIONS}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    answer = answer_to(client, "chat/completions", body)
    if answer and (choice := answer["choices"][0])["finish_reason"] != "length":
        message = choice["message"]
        found = json.loads(
            message["tool_calls"][0]["function"]["arguments"] if is_call else message["content"]
        )
        if strategies.can_be_validated(schema):
            event("validated")
            jsonschema.validate(found, schema)


@fuzzed(
    100,
    strategies.damaged(st.sampled_from([posted({"prompt": "a"}), strategies.CHUNKED]), strategies.HTTP_BITS),
)
def test_damaged_http(client, data):
    with connected(client, data) as link, suppress(ConnectionResetError):
        link.settimeout(0.02)  # a request that is not whole has no answer
        with suppress(TimeoutError):
            assert not link.recv(10).startswith(b"HTTP/1.1 5")


@pytest.mark.parametrize("path", [b"/v1/completions", b"/none"])
def test_a_broken_chunk_closes_the_connection_without_a_traceback(client, path):
    head, _, _ = strategies.CHUNKED.replace(b"/v1/completions", path).partition(b"2\r\n")
    with connected(client, head + b"x\r\n") as link, link.makefile("rb") as answers:
        assert answers.read().startswith(b"HTTP/1.1 4")


@pytest.fixture(scope="module")
def form_client():
    """The form is read as for a real model, whose decoding of sounds has tests of its own."""
    model = Mock(Transcriptions, service=Mock(failure=None), answer=AsyncMock(return_value=json_response({})))
    with running(Api(model, Policy("tiny", None, 8, 0), 448)) as client:
        yield client


@fuzzed(100, strategies.forms, strategies.form_types)
def test_forms(form_client, data, content_type):
    answer_to(form_client, "audio/transcriptions", data, {"Content-Type": content_type})


def values_in(found):
    if isinstance(found, dict):
        return 1 + (sum(1 + values_in(item) for item in found.values()) or 1)
    return 1 + (sum(map(values_in, found)) or 1) if isinstance(found, list) else 1


@fuzzed(100, strategies.anything, st.integers(1, 9))
def test_values_are_counted_as_the_parser_would_find_them_wherever_the_scan_is_cut(document, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SCANNED_BYTES", piece)
        assert limits.checked_value_count(json.dumps(document).encode()) == values_in(document)
