"""What one request may cost, and that requests within the limits still get the right answers."""

import json
import re
import sys
import time

import jsonschema
import openai
import pytest

from sharding.runtime.server import admission, cost, grammar, limits
from tests.server import heavy_schemas
from tests.server.clients import connected, eventually, fetch, metrics, posted, serving_here
from tests.support.manual import ROOT

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = limits.MAX_PROMPT_CHARACTERS


@pytest.fixture(scope="module")
def served(bundle):
    with serving_here(bundle) as both:
        yield both


@pytest.fixture
def client(served):
    """Whatever a test sends, nothing stays counted afterwards."""
    api, client = served
    yield client
    totals = api._admission
    eventually(lambda: totals.answers == totals.requests == totals.bytes == 0)


def form_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def forcing(schema):
    return {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": "required",
    }


def refusal(client, body):
    status, text = fetch(client, "chat/completions" if "messages" in body else "completions", body)
    assert status == 400, text[:300]
    assert len(text) < 3000
    return json.loads(text)["error"]["message"]


PAST_LIMITS = {
    "lists and objects are past": lambda: {"prompt": [[]] * 1_000_000},
    "values are past": lambda: {"prompt": [1] * limits.MAX_VALUES},
    "keys are past": lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(limits.MAX_KEYS), 1)},
    "4,097 messages are past": lambda: {"messages": HELLO * (limits.MAX_MESSAGES + 1)},
    "`prompt` has 1,048,577 characters": lambda: {"prompt": ["a", "a" * (TEXT + 1)]},
    "characters of `prompt` are past": lambda: {"prompt": ["a" * 30_000] * 140},
    "`messages` has 1,048,": lambda: {"messages": HELLO, "chat_template_kwargs": {"documents": ["a" * TEXT]}},
    "`messages` has 1,200,": lambda: {
        "messages": [{"role": "user", "content": [{"text": "a" * 400_000}]}] * 3
    },
    "bytes of `tools` are past": lambda: {"messages": HELLO, **forcing({"description": "a" * 2**19})},
    "log-probabilities are past": lambda: {"prompt": ["a"] * 4, "n": 128, "logprobs": 20, "max_tokens": 200},
    "answer's log-probabilities": lambda: {"prompt": ["a" * 200] * 4, "n": 128, "logprobs": 20, "echo": True},
    "`logit_bias` and `prediction` are past": lambda: {
        "prompt": "a",
        "n": 128,
        "logit_bias": dict.fromkeys(range(2**15 + 1), 1),
    },
    "is not supported": lambda: {"prompt": "a", "k" * 10**6: 1},
}


@pytest.mark.parametrize("words", PAST_LIMITS)
def test_a_request_past_a_limit_is_refused_before_the_engine_sees_it(client, words):
    before = metrics(client)["prompt_tokens_total"]
    assert words in refusal(client, PAST_LIMITS[words]())
    assert metrics(client)["prompt_tokens_total"] == before


def test_marks_within_a_text_are_not_counted_as_json(client):
    text = '[{,:\\"\\\\' * 400_000
    assert fetch(client, "completions", {"prompt": "a", "max_tokens": 1, "user": text})[0] == 200


def test_tokens_are_counted_over_all_choices(client, monkeypatch):
    monkeypatch.setattr(cost, "MAX_TOKENS", 100)
    asked = {"model": "tiny", "n": 4, "extra_body": {"ignore_eos": True}}
    assert "tokens of the prompts" in refusal(client, {"prompt": "a" * 26, "n": 4})
    assert "104 new tokens are past" in refusal(client, {"prompt": "a", "n": 4, "max_tokens": 26})
    assert client.completions.create(**asked, prompt="a" * 25, max_tokens=25).usage.completion_tokens == 100
    unbounded = client.chat.completions.create(**asked, messages=HELLO)
    assert (unbounded.usage.completion_tokens, unbounded.choices[0].finish_reason) == (100, "length")


@pytest.mark.parametrize("prompt", ["a" * 300, "a" * 100_000, "a" * (TEXT + 1), [5] * 300], ids=len)
def test_a_prompt_past_the_context_has_the_words_that_litellm_looks_for(client, prompt):
    with pytest.raises(
        openai.BadRequestError, match="This model's maximum context length is 256 tokens"
    ) as caught:
        client.completions.create(model="tiny", prompt=prompt)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_choices_that_echo_one_prompt_share_its_scores(served, client, monkeypatch, stream):
    engine, added = served[0]._model.service.engine, []
    asked = {"model": "tiny", "temperature": 0, "echo": True, "logprobs": 2, "max_tokens": 2}
    prompts = ["The quick brown fox jumps over the dog", "Once upon a time"]
    alone = [client.completions.create(**asked, prompt=prompt).choices[0] for prompt in prompts]
    monkeypatch.setattr(engine, "add", lambda request, add=engine.add: (added.append(request), add(request)))
    answer = client.completions.create(**asked, prompt=prompts, n=5, stream=stream)
    pieces = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert sum(request.scores_prompt for request in added) == 2
    for index in range(10):
        own, wanted = [piece for piece in pieces if piece.index == index], alone[index // 5]
        assert "".join(piece.text for piece in own) == wanted.text
        for column in ("tokens", "token_logprobs", "text_offset"):
            found = [entry for piece in own for entry in getattr(piece.logprobs, column)]
            assert found == pytest.approx(getattr(wanted.logprobs, column), abs=1e-4)


def test_large_requests_fill_the_memory_for_large_ones_only(served, client, monkeypatch):
    monkeypatch.setattr(admission, "MEMORY_BYTES", 300_000)
    large = {"prompt": "a", "max_tokens": 1, "user": "a" * 300_000}
    with connected(client, posted(large, missing=1)):
        eventually(lambda: served[0]._admission.bytes > 200_000)
        status, text = fetch(client, "completions", large)
        assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
        assert fetch(client, "completions", large | {"user": "a"})[0] == 200
    eventually(lambda: served[0]._admission.bytes == 0)
    assert fetch(client, "completions", large)[0] == 200


@pytest.mark.parametrize("name", heavy_schemas.TOO_COSTLY)
def test_a_schema_that_would_stall_or_crash_the_server_is_refused(client, name):
    message = refusal(client, {"messages": HELLO, "response_format": form_of(heavy_schemas.TOO_COSTLY[name])})
    assert re.search("goes past|past the limit", message)


def test_a_long_chain_of_references_is_answered_or_refused(client):
    asked = {"messages": HELLO, "max_tokens": 2}
    form = form_of(heavy_schemas.chain(1000))
    assert fetch(client, "chat/completions", asked | {"response_format": form})[0] == 200
    for count in (1000, 12_000):
        assert "cannot enforce `tools`" in refusal(client, asked | forcing(heavy_schemas.chain(count)))


@pytest.mark.parametrize(
    ("schema", "digits"),
    [
        (heavy_schemas.INT64, 18),
        ({"type": "integer", "minimum": 2**62 + 1, "maximum": 2**62 + 2049}, 19),
        ({"type": "integer", "exclusiveMinimum": 2 * 10**18}, 19),
        ({"type": "integer", "maximum": -2 * 10**18}, 19),
        ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, 18),
        ({"type": "string", "maxLength": 2**63 - 1, "pattern": "^9{20}$"}, 20),
        ({"const": {"maxLength": 10**15}}, 16),
    ],
    ids=str,
)
def test_the_bounds_of_wide_types_are_enforced(client, schema, digits):
    # The tiny model would write a 9 wherever it may, and a point nowhere.
    asked = {"model": "tiny", "messages": HELLO, "temperature": 0, "logit_bias": {"13": 100, "79": -100}}
    (choice,) = client.chat.completions.create(**asked, response_format=form_of(schema)).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert sum(map(str.isdigit, choice.message.content)) >= digits


@pytest.mark.parametrize("schema", [{"enum": [1, [2**53 + 1]]}, {"multipleOf": 10**400}, {"minimum": 2**64}])
def test_a_schema_that_llguidance_would_misread_is_refused(client, schema):
    assert "cannot enforce" in refusal(client, {"messages": HELLO, "response_format": form_of(schema)})


def test_the_most_optional_properties_are_enforced(client):
    schema = heavy_schemas.optional(limits.MAX_PROPERTIES)
    asked = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 30}
    commas = {"logit_bias": {"67": 100, "77": 100}}  # and quotes, so that a second property begins
    (choice,) = client.chat.completions.create(**asked, **commas, response_format=form_of(schema)).choices
    assert re.match(r'\{"property_\d+": -?\d+, "p', choice.message.content)


def test_a_late_mask_holds_up_only_its_own_answer_and_changes_no_token(client, monkeypatch):
    schema = {"type": "string", "pattern": "^[a-z]{20}$"}
    asked = {"model": "tiny", "messages": HELLO, "seed": 1, "n": 2, "response_format": form_of(schema)}
    wanted, others = client.chat.completions.create(**asked).choices, []

    def late_mask(matcher, compute=grammar._next_mask):
        if not others:
            others.append(None)
            others[0] = fetch(client, "completions", {"prompt": "a", "max_tokens": 3})[0]
        time.sleep(0.01)
        return compute(matcher)

    monkeypatch.setattr(grammar, "_next_mask", late_mask)
    monkeypatch.setattr(grammar, "MASK_SECONDS", 0)
    assert client.chat.completions.create(**asked).choices == wanted
    assert others == [200]


def test_the_manual_states_every_limit():
    manual = (ROOT / "docs/serving.md").read_text()
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            in_bytes = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
            assert (in_bytes if name.endswith("BYTES") else f"{limit:,}") in manual, name
