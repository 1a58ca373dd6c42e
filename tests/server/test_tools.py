"""Calls of tools, from a model that says what the test tells it to."""

import json
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import transformers

from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.padded import PaddedStages
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.server.app import Api, Decoder, Policy
from sharding.runtime.server.completions import Completions
from tests.runtime import tokenizer_files
from tests.runtime.test_text import files_in
from tests.server.clients import running

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "When", "parameters": SCHEMA}}]
ASKED = {
    "model": "tiny",
    "temperature": 0,
    "messages": [{"role": "user", "content": "Hello"}],
    "tools": TOOLS,
}
ARGUMENTS = {"city": "1é", "days": 2}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "rain", "arguments": {JSON}}}'


class Puppet:
    depth = 1

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def will_say(self, text):
        self.script = [*self.tokenizer(text).input_ids, self.tokenizer.eos_token_id]

    def submit(self, function, inputs):
        end, future = int(inputs["start"][0] + inputs["count"][0]), Future()
        if function == "prefill":
            self.prompt_length = inputs["total"][0]
        token = self.script[max(0, end - self.prompt_length)]
        future.set_result({"logits": np.eye(len(self.tokenizer), dtype=np.float32)[[token]]})
        return future


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    tokenizer_files.vocabulary_and_merges(folder)
    special = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
    tokenizer_files.amend(folder, chat_template=TEMPLATE, extra_special_tokens=special)
    puppet = Puppet(transformers.AutoTokenizer.from_pretrained(folder))
    capacity = Capacity(1, 1024, 64, len(puppet.tokenizer), has_slots=True)
    completions = Completions(InputProcessor(files_in(folder), capacity))
    with (
        closing(Service(Engine(PaddedStages(puppet, capacity), None, capacity))) as service,
        running(Api(Decoder(completions, service), Policy("tiny", None, 8), 1024)) as client,
    ):
        yield SimpleNamespace(puppet=puppet, chat=client.chat.completions, client=client)


@pytest.mark.parametrize(
    ("said", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", None, 1),
        (
            f"I will <look>.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>",
            "I will <look>.",
            2,
        ),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", None, 2),
        (f"[TOOL_CALLS] [{CALL}]", None, 1),
        (f"[TOOL_CALLS]rain[ARGS]{JSON}[TOOL_CALLS]rain[ARGS]{JSON}", None, 2),
        (f'{{"name": "rain", "parameters": {JSON}}}', None, 1),
        (f"<|python_tag|>{CALL}; {CALL}", None, 2),
        (f"<function=rain>{JSON}</function>", None, 1),
        (
            "<tool_call>\n<function=rain>\n<parameter=city>\n1é\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
            None,
            1,
        ),
        *(
            (text, text, 0)
            for text in ("a <tool b \n", '{"name": "Bo"}', f"So <tool_call>{CALL[:-1]}", "{1}")
        ),
    ],
)
def test_calls_are_found_in_the_common_formats_and_other_text_stays(served, said, content, count):
    served.puppet.will_say(said)
    with served.chat.stream(**ASKED) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for (choice,) in (served.chat.create(**ASKED).choices, streamed.choices):
        calls = choice.message.tool_calls or []
        assert [(it.function.name, json.loads(it.function.arguments)) for it in calls] == [
            ("rain", ARGUMENTS)
        ] * count
        assert len({it.id for it in calls}) == count
        assert (choice.message.content or None, choice.finish_reason) == (
            content,
            "tool_calls" if count else "stop",
        )


def test_tools_and_their_results_go_through_the_template(served):
    served.puppet.will_say(f"<tool_call>{CALL}{CALL}")
    message = served.chat.create(**ASKED, parallel_tool_calls=False).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    answer = served.chat.create(**ASKED | {"messages": [message, result]}, tool_choice="none")
    assert answer.choices[0].message.tool_calls is None
    wanted = served.puppet.tokenizer(f"{json.dumps(TOOLS)}assistant: 1étool: wet").input_ids
    assert answer.usage.prompt_tokens == len(wanted)


def test_what_an_unforced_call_cannot_promise_is_refused(served):
    strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    for options in ({"tools": strict}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(openai.BadRequestError, match="force a call"):
            served.chat.create(**ASKED | options)


def test_logprobs_give_the_bytes_of_half_a_character(served):
    served.puppet.will_say("a語 the")
    entries = served.chat.create(**ASKED, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(it.bytes) for it in entries).decode() == "a語 the</s>"
    assert entries[1].token == r"bytes:\xe8"
