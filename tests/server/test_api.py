"""What the server answers, through OpenAI's client over a socket, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
import transformers

from sharding.runtime.server.limits import MAX_BODY_BYTES
from tests.server.clients import KEY, fetch, metrics, serving
from tests.support.checkpoints import reference_model

GREEDY = {"model": "tiny", "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "sun")]


@pytest.fixture(scope="module")
def client(bundle):
    with serving(bundle, "--cache-tokens", 256) as (_, client):
        yield client


@pytest.fixture(scope="module")
def model(bundle):
    return reference_model(bundle.parent / "checkpoint").requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer(bundle):
    return transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")


def continuation(model, ids, count, **settings):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, **settings)[0, len(ids) :].tolist()


def test_it_names_its_model_and_is_healthy_without_a_key(client):
    assert [it.id for it in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert fetch(client, "/health", headers={})[0] == 200


def test_completions_are_transformers_whole_and_streamed(client, model, tokenizer):
    prompts = ["Once upon a time, in a land far away", "b"]
    rows = tokenizer(prompts).input_ids
    wanted = [continuation(model, ids, 16) for ids in rows]
    texts = tokenizer.decode(wanted, skip_special_tokens=True)
    for given in (prompts, rows):
        whole = client.completions.create(**GREEDY, prompt=given, n=2)
        assert [(it.index, it.text) for it in whole.choices] == list(enumerate(np.repeat(texts, 2)))
        assert [it.finish_reason for it in whole.choices[::2]] == [
            "stop" if it[-1] == 2 else "length" for it in wanted
        ]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, 2 * sum(map(len, wanted)))
    assert whole.usage.prompt_tokens_details.cached_tokens == 32

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**GREEDY, prompt=prompts, n=2, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    for choice in whole.choices:
        own = [it for it in choices if it.index == choice.index]
        assert "".join(it.text for it in own) == choice.text
        assert [it.finish_reason for it in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_is_transformers_whole_and_streamed(client, model, tokenizer):
    plain = [{"role": "system", "content": "Be brief"}, *HELLO]
    ids = tokenizer.apply_chat_template(plain, add_generation_prompt=True).input_ids
    wanted = continuation(model, ids, 12)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HELLO]
    asked = {**GREEDY, "messages": parts, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    (whole,) = client.chat.completions.create(**asked).choices
    with client.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    logprobs = model(torch.tensor([ids + wanted[:-1]])).logits[0, -len(wanted) :].log_softmax(-1)
    for choice in (whole, streamed):
        assert choice.message.role == "assistant"
        assert choice.message.content == tokenizer.decode(wanted, skip_special_tokens=True)
        entries = choice.logprobs.content
        assert [bytes(it.bytes).decode() for it in entries] == tokenizer.convert_ids_to_tokens(wanted)
        found = [[top.logprob for top in it.top_logprobs] for it in entries]
        np.testing.assert_allclose(found, logprobs.topk(3).values, atol=1e-3)


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_every_token_of_the_prompt(client, model, tokenizer, new):
    prompt = "The quick brown fox jumps over the dog"
    ids = tokenizer(prompt).input_ids
    ids += continuation(model, ids, new) if new else []
    (choice,) = client.completions.create(
        **GREEDY, prompt=prompt, echo=True, logprobs=1, max_tokens=new
    ).choices
    found, wanted = choice.logprobs, model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    assert choice.text == "".join(found.tokens) == tokenizer.decode(ids)
    assert found.text_offset == list(range(len(ids)))
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(found.token_logprobs[1:], wanted[range(len(wanted)), ids[1:]], atol=1e-3)
    np.testing.assert_allclose(
        [max(it.values()) for it in found.top_logprobs[1:]], wanted.amax(-1), atol=1e-3
    )


def test_stop_strings_seeds_and_penalties(client, model, tokenizer):
    def texts(temperature=0, n=1, stream=False, **extra):
        asked = {"model": "tiny", "prompt": "Hello", "max_tokens": 30, "temperature": temperature, "n": n}
        found = client.completions.create(**asked, stream=stream, extra_body={"ignore_eos": True, **extra})
        return ["".join(it.choices[0].text for it in found)] if stream else [it.text for it in found.choices]

    (plain,), (varied,) = texts(), texts(1, seed=0)
    for stream in (False, True):
        assert texts(1, seed=0, stream=stream, stop=[varied[9:12], varied[1:3] + "é"]) == [varied[:9]]
    assert texts(1, 2, seed=-1) == texts(1, 2, seed=-1) != texts(1, 2, seed=2)
    assert len(set(texts(None, 3, seed=1))) == 3
    assert texts(1, top_k=1) == texts(1, top_p=0) == texts(1, min_p=1) == [plain]
    assert texts(logit_bias={tokenizer.convert_tokens_to_ids("z"): 100}) == ["z" * 30]
    assert texts(frequency_penalty=2) != [plain] != texts(presence_penalty=2)
    wanted = continuation(model, tokenizer("Hello").input_ids, 30, repetition_penalty=2.0, eos_token_id=[])
    assert texts(repetition_penalty=2) == [tokenizer.decode(wanted, skip_special_tokens=True)]


def test_a_random_model_is_held_to_a_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA, "strict": True}}
    for choice in client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=form, n=4
    ).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sun"}}])
def test_a_forced_call_fits_its_tool(client, choice):
    asked = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "n": 3, "seed": 0}
    for answer in client.chat.completions.create(**asked).choices:
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
        assert call.function.name in (["rain", "sun"] if choice == "required" else ["sun"])
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@pytest.mark.sweep
def test_many_clients_in_a_small_pool_get_the_answers_that_they_would_alone(client):
    def answer(number):
        asked = {"prompt": "A common opening. " * (number % 3) + str(number), "max_tokens": 70}
        return client.completions.create(**GREEDY, **asked, extra_body={"ignore_eos": True}).choices[0].text

    before = metrics(client)
    with ThreadPoolExecutor(12) as clients:
        together = list(clients.map(answer, range(12)))
    after = metrics(client)
    assert together == list(map(answer, range(12)))
    assert after["preemptions_total"] > before["preemptions_total"]
    assert after["generated_tokens_total"] - before["generated_tokens_total"] == 12 * 70
    assert after["pages_used"] == after["requests_running"] == 0


UNSATISFIABLE = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("completions", b"{", 400, "not a JSON object"),
        ("completions", b'{"prompt": "\xff"}', 400, "not a JSON object"),
        pytest.param("completions", b'{"prompt": ' + b"[" * 100_000, 400, "nesting is past", id="nested"),
        ("completions", {}, 400, "`prompt`"),
        ("completions", {"prompt": ""}, 400, "has no tokens"),
        ("completions", {"prompt": [1, "a"]}, 400, "must be a text or token ids"),
        ("completions", {"prompt": [101]}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "logit_bias": {"101": 1}}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "max_tokens": 256, "stream": True}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a" * 1_000_000}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, '"param":"temperature"'),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "`best_of` is not supported"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "`suffix` is not supported"),
        ("completions", {"prompt": "a", "max_token": 2}, 400, "did you mean `max_tokens`"),
        ("completions", {"prompt": ["a"] * 20, "n": 128}, 400, "takes 2048 at a time"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "model_not_found"),
        ("chat/completions", {"messages": []}, 400, "at least one message"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "`text`",
        ),
        ("chat/completions", {"messages": HELLO, "audio": {}}, 400, "is not supported"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "not among `tools`"),
        ("chat/completions", {"messages": HELLO, "response_format": UNSATISFIABLE}, 400, "uniqueItems"),
        ("embeddings", {"input": "a"}, 400, "gives no embeddings"),
        ("images", {}, 404, "/v1/images"),
        ("completions", None, 405, "GET"),
    ],
)
def test_a_bad_request_gets_openais_error(client, path, body, status, words):
    found, text = fetch(client, path, body)
    assert (found, words in text) == (status, True), text
    assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}


def test_what_changes_no_answer_is_let_through(client):
    harmless = {"user": "me", "best_of": 1, "suffix": None, "stop": None, "metadata": {"a": "b"}}
    assert fetch(client, "completions", {"prompt": "a", "max_tokens": 1, **harmless})[0] == 200


def test_the_key_and_the_bodys_size_are_checked_before_the_body_is_read(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key=KEY[:-1]).models.list()
    promised = {"Content-Length": str(MAX_BODY_BYTES + 1)}
    assert fetch(client, "completions", b"{", promised)[0] == 401
    status, text = fetch(client, "completions", b"{", promised | {"Authorization": f"Bearer {KEY}"})
    assert (status, str(MAX_BODY_BYTES) in json.loads(text)["error"]["message"]) == (413, True)
