"""What each family's template writes for an answer is read back, and is what its grammar allows."""

import json
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import jsonschema
import pytest
from hypothesis import event
from hypothesis import strategies as st

from sharding.errors import InputError
from sharding.runtime.engine.generation import joined
from sharding.runtime.inputs.chat import chat_of
from sharding.runtime.server import grammar
from sharding.runtime.server.bodies import ChatBody, checked_body
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.failures import Refusal
from tests.server import strategies
from tests.server.families import FAMILIES, write_family
from tests.server.fuzzing import fuzzed
from tests.server.puppets import puppet_service

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "unit": {"enum": ["1", "C", 2]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"is-wet": {"type": "boolean"}, "name": {"type": "string", "maxLength": 3}},
            "required": ["name"],
            "additionalProperties": False,
        }
    },
}
FIRST = {"city": ' a "1é" <b>\n{c: 2}', "code": "007", "days": 2, "stops": [{"is-wet": True, "name": "7"}]}
SECOND = {"city": "12", "code": None, "days": 9, "unit": "1"}
CALLS = [("rain.at", FIRST), ("rain", SECOND)]
QUESTION = [{"role": "user", "content": "Hello"}]
FORM = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


def tools(schema=SCHEMA, **more):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **more}} for name, _ in CALLS
    ]


def turn(content="", calls=(), **more):
    made = [
        {
            "id": f"toolu_{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for number, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, **more}


class Model:
    def __init__(self, family, puppet, service):
        self.family, self.puppet, self._service, self._completions = (
            family,
            puppet,
            service,
            Completions(puppet),
        )
        self.thought = "I could call rain" if family.thought else ""
        self.calls = CALLS[:1] if family.is_single else CALLS

    def answers(self, said, **body):
        self.puppet.script = said
        order = self._completions.order(checked_body({"messages": QUESTION, **body}, ChatBody), Mock())
        list(self._service.pieces(list(order.choices)))
        return [
            (
                joined(it.parts, "reasoning"),
                it.text,
                [(part.function, json.loads(part.text)) for part in it.parts if part.kind == "call"],
            )
            for it in order.choices
            if it.finish == "stop"
        ]

    def written(self, message):
        """What the template has for this message, after its own beginning of an answer."""
        tokenizer = self.puppet.tokenizer
        text = tokenizer.render(tokenizer.template.adapted(chat_of([*QUESTION, message])))
        return text.split("<s>assistant:")[1].removeprefix(self.family.prompt).removesuffix("</s>")


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    write_family(folder := tmp_path_factory.mktemp("family"), family := FAMILIES[request.param])
    with puppet_service(folder) as loaded, pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar, "measured_bytes", lambda *_: 0)  # a process for each; test_tools.py has them
        yield Model(family, *loaded)


@pytest.mark.parametrize(
    "asked",
    [
        {"tools": tools()},
        {"tools": tools(strict=True)},
        {"tools": [*tools(), {"type": "function", "function": {"name": "other", "strict": True}}]},
    ],
    ids=["free", "strict", "beside a strict one"],
)
def test_reasoning_words_and_calls_are_read_back(model, asked):
    words = "I will <look>." if model.family.has_words else ""
    said = model.written(turn(words, model.calls, reasoning_content=model.thought))
    assert model.answers(said, **asked) == [(model.thought, words, model.calls)]
    said = model.written(turn("It is wet.", reasoning_content=model.thought))
    assert model.answers(said, **asked) == [(model.thought, "It is wet.", [])]


def test_a_call_inside_reasoning_is_no_call(model):
    if model.thought:
        draft = model.written(turn("", CALLS[:1], reasoning_content="x")).split("x", 1)[1]
        for closing in (
            "</think>",
            "</mm:think>",
            "<|end|>",
            "<channel|>",
            "[/THINK]",
            "<|call|>",
            "<|close|>",
        ):
            draft = draft.replace(closing, "")
        thought = f"Perhaps {draft} or not"
        said = model.written(turn("", CALLS[1:], reasoning_content="THOUGHT")).replace("THOUGHT", thought)
        for strict in (False, True):
            assert model.answers(said, tools=tools(strict=strict)) == [(thought, "", CALLS[1:])]
    else:
        assert model.answers("<think>a</think>b", tools=tools()) == [("a", "b", [])]


def test_a_schema_or_a_forced_call_leaves_the_reasoning_free(model):
    content = model.written(turn(json.dumps(SECOND), reasoning_content=model.thought))
    call = model.written(turn("", CALLS[:1], reasoning_content=model.thought))
    for asked in ({}, {"tools": tools()}):
        assert model.answers(content, response_format=FORM, **asked) == [
            (model.thought, json.dumps(SECOND), [])
        ]
    for asked in ({"response_format": FORM}, {"tool_choice": "required"}):
        assert model.answers(call, tools=tools(), **asked) == [(model.thought, "", CALLS[:1])]


def test_a_strict_call_fits_its_schema_whatever_the_model_would_write(model):
    """The script ends where the function's name begins, and chance goes on from there."""
    bounded = SCHEMA["properties"] | {"city": {"type": "string", "pattern": "^[a-c]{2}$"}}
    schema, tokenizer = SCHEMA | {"properties": bounded}, model.puppet.tokenizer
    said = model.written(turn("", CALLS[:1], reasoning_content="x" if model.thought else ""))
    start = tokenizer.encode(said[: said.index("rain")], add_special_tokens=False)
    model.puppet.is_loose = True
    try:
        asked = {"tools": tools(schema, strict=True), "parallel_tool_calls": False, "max_tokens": 600}
        choice = "required" if "llama" in model.puppet.style.call_formats[0].family else "auto"
        answers = model.answers(start, **asked, tool_choice=choice, n=2, seed=0)
    finally:
        model.puppet.is_loose = False
    assert answers
    for _, _, [(_, arguments)] in answers:
        jsonschema.validate(arguments, schema)


@pytest.fixture(scope="module")
def notations(tmp_path_factory):
    with ExitStack() as stack:
        models = {}
        for name in ("qwen-coder", "gemma4", "deepseek-v4", "minimax-m3"):
            write_family(folder := tmp_path_factory.mktemp("notation"), FAMILIES[name])
            models[name] = Model(FAMILIES[name], *stack.enter_context(puppet_service(folder)))
        yield models


@fuzzed(20, st.sampled_from(["qwen-coder", "gemma4", "deepseek-v4", "minimax-m3"]), strategies.schemas)
def test_any_strict_schema_is_refused_or_holds_in_a_familys_own_notation(notations, name, inner):
    schema = {
        "type": "object",
        "properties": {"a": inner},
        "required": ["a"],
        "$defs": strategies.DEFINITIONS,
    }
    model = notations[name]
    begun = model.written(turn("", CALLS[:1])).split("rain")[0]
    model.puppet.is_loose = True
    with suppress(Refusal, InputError):
        asked = {"tools": tools(schema, strict=True)[:1], "tool_choice": "required", "max_tokens": 150}
        for _, _, [(_, arguments)] in model.answers(begun, **asked, seed=0):
            if strategies.can_be_validated(schema):
                event("validated")
                jsonschema.validate(arguments, schema)


def test_references_that_would_make_a_vast_grammar_are_refused(notations):
    wide = {"type": "object", "properties": {f"p{it}": {"$ref": "#"} for it in range(900)}}
    with pytest.raises(Refusal, match="limit of its size"):
        notations["gemma4"].answers("", tools=tools(wide, strict=True))


def test_an_agents_history_is_rendered_with_every_call_and_result(model):
    results = [{"role": "tool", "tool_call_id": f"toolu_{it}", "content": f"result {it}"} for it in (0, 1)]
    rules = [{"role": role, "content": f"{role} rule"} for role in ("system", "developer")]
    history = [*rules, *QUESTION, turn("Looking.", CALLS, reasoning=model.thought), *results]
    model.answers("", messages=history, tools=tools())
    heard = model.puppet.heard
    asked, said = heard.split("<s>assistant:", 1)
    assert "system rule\ndeveloper rule" in asked
    assert all(text in said for text in ("007", "12", "result 0", "result 1", model.thought))
    assert "{'" not in said
