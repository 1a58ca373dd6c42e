"""Reasoning and calls of tools through chat completions, from a model that says what the test tells it to."""

import json
import shutil
import sys

import openai
import pytest

import sharding
from sharding.bundle import open_bundle
from sharding.bundle.side_files import SideFiles
from sharding.runtime import hosting
from sharding.runtime.inputs.chat import chat_of
from sharding.runtime.inputs.tokenizer import Tokenizer
from tests.runtime import tokenizer_files
from tests.server.clients import fetch
from tests.server.families import FAMILIES, write_family
from tests.server.puppets import Puppet, serving_puppet
from tests.support.bundles import exported
from tests.support.cli import shardc

TEMPLATE = (
    "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "{{ '<think>' if enable_thinking }}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "When", "parameters": SCHEMA}}]
PLAIN = {"model": "tiny", "temperature": 0, "messages": [{"role": "user", "content": "Hello"}]}
ASKED = PLAIN | {"tools": TOOLS}
ARGUMENTS = {"city": "1é", "days": 2}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALL = f'{{"name": "rain", "arguments": {JSON}}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"


def with_schema(schema, **more):
    return {"tools": [{"type": "function", "function": {"name": "rain", "parameters": schema, **more}}]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tokenizer_files.vocabulary_and_merges(folder := tmp_path_factory.mktemp("puppet"))
    special = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|other|>"]
    tokenizer_files.amend(folder, chat_template=TEMPLATE, extra_special_tokens=special)
    with serving_puppet(folder, context=1024) as served:
        yield served


def answers(served, said, **asked):
    """Whole and streamed, which must agree."""
    served.puppet.script = said
    chunks = [chunk.choices[0] for chunk in served.chat.create(**asked, stream=True)]
    (whole,) = served.chat.create(**asked).choices
    found = []
    for messages, finish in (
        ([it.delta for it in chunks], chunks[-1].finish_reason),
        ([whole.message], whole.finish_reason),
    ):
        calls = [call for message in messages for call in message.tool_calls or []]
        reasoning, same, content = (
            "".join(getattr(message, name, None) or "" for message in messages)
            for name in ("reasoning_content", "reasoning", "content")
        )
        assert (reasoning, len({call.id for call in calls})) == (same, len(calls))
        assert [getattr(call, "index", at) for at, call in enumerate(calls)] == list(range(len(calls)))
        assert finish == ("tool_calls" if calls else "stop")
        found.append((reasoning, content, [json.loads(call.function.arguments) for call in calls]))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("said", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>", "", 1),
        (f"I will <look>.\n{TAGGED}\n{TAGGED}\n", "I will <look>.", 2),
        (f"First\n{TAGGED}\nand then\n{TAGGED}", "First\nand then", 2),
        (f"I use <tool_call> marks. {TAGGED}", "I use <tool_call> marks.", 1),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (f"<tool_call>{CALL}", "", 1),
        (f"[TOOL_CALLS] [{CALL}]", "", 1),
        (f"[TOOL_CALLS]rain[ARGS]{JSON} and [TOOL_CALLS]rain[ARGS]{JSON}", "and", 2),
        (f'{{"name": "rain", "parameters": {JSON}}}', "", 1),
        (f"<|python_tag|>{CALL}; {CALL}", "", 2),
        (f"<function=rain>{JSON}</function>", "", 1),
        (
            "<function=rain>\n<parameter=city>\n1é\n</parameter>\n<parameter=days>2</parameter></function>",
            "",
            1,
        ),
        *(
            (text, text, 0)
            for text in (
                " a <tool b \n",
                '{"name": "Bo"}',
                f"So <tool_call>{CALL[:-1]}",
                "{1}",
                TAGGED.replace("rain", "snow"),
                TAGGED.replace("2", "NaN"),
                "<function=rain><parameter=city>a</parameter>",
                "A <think>b</think>",
            )
        ),
    ],
)
def test_calls_are_found_in_the_common_formats_and_other_text_stays(served, said, content, count):
    assert answers(served, said, **ASKED) == ("", content, [ARGUMENTS] * count)


def test_an_argument_may_hold_the_mark_that_closes_its_call(served):
    said = TAGGED.replace("1é", "</tool_call>")
    assert answers(served, said, **ASKED)[2] == [ARGUMENTS | {"city": "</tool_call>"}]


def test_bare_values_take_the_schemas_types_also_as_python_writes_them(served):
    kinds = {"a": {"type": "array"}, "b": {"type": ["string", "null"]}, "c": {"type": "string"}, "d": {}}
    values = {"a": "[{'x': True}]", "b": "None", "c": "[True]", "d": "{1, 2}"}
    said = "<function=rain>" + "".join(f"<parameter={key}>{text}</parameter>" for key, text in values.items())
    found = answers(served, f"{said}</function>", **PLAIN, **with_schema({"properties": kinds}))[2]
    assert found == [values | {"a": [{"x": True}], "b": None}]


def test_a_number_past_all_floats_stays_valid_json(served):
    assert answers(served, TAGGED.replace("2", "-1e999"), **ASKED)[2][0]["days"] == -sys.float_info.max


def test_a_control_token_that_is_only_spelled_out_marks_nothing(served):
    encode = served.puppet.tokenizer.encode
    tokens = [token for piece in ("[TOOL", f"_CALLS][{CALL}]") for token in encode(piece)]
    assert answers(served, tokens, **ASKED) == ("", f"[TOOL_CALLS][{CALL}]", [])


def test_tools_reasoning_and_results_go_back_through_the_template(served):
    served.puppet.script = f"<think>Hm.</think>{TAGGED}{TAGGED}"
    message = served.chat.create(**ASKED, parallel_tool_calls=False).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    answer = served.chat.create(**ASKED | {"messages": [message, result]}, tool_choice="none")
    assert (answer.choices[0].message.tool_calls, answer.choices[0].message.content) == (None, TAGGED * 2)
    assert served.puppet.heard == f"{json.dumps(TOOLS)}assistant: Hm.1étool: wet"
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_a_prompt_may_end_inside_the_reasoning_where_neither_schema_nor_stop_string_holds(served):
    asked = PLAIN | {"reasoning_effort": "low", "stop": "!"}
    assert answers(served, "Hm!\n</think>\n\nYes! No", **asked) == ("Hm!", "Yes", [])
    assert served.puppet.heard == "lowuser: Hello<think>"
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": ["wet"]}}}
    assert answers(served, "Hm</think>It rains", **asked, response_format=form) == ("Hm", '"wet"', [])
    served.puppet.script = "a b</think>c"
    usage = served.chat.create(**asked).usage
    assert usage.completion_tokens_details.reasoning_tokens == usage.completion_tokens - 2
    assert answers(served, "Yes", **asked | {"reasoning_effort": "none"}) == ("", "Yes", [])


def test_a_strict_tool_allows_text_or_a_call_that_fits(served):
    schema = {"properties": {"days": {"const": 5}}, "required": ["days"], "additionalProperties": False}
    asked = PLAIN | with_schema(schema, strict=True)
    assert answers(served, "It is wet.", **asked) == ("", "It is wet.", [])
    assert "system: To use a function, write <tool_call>" in served.puppet.heard  # its template has no format
    said = 'So <tool_call>{"name": "rain", "arguments": {"days": 7}}</tool_call>'
    assert answers(served, said, **asked) == ("", "So", [{"days": 5}])
    assert answers(served, f"[TOOL_CALLS][{CALL}]", **asked)[2] == []


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(served):
    properties = {
        "city": {"oneOf": [{"type": "string", "format": "town"}, {"type": "string"}]},
        "days": {"type": "integer"},
        "more": {"type": "array", "uniqueItems": True, "items": {"propertyNames": {"maxLength": 2}}},
    }
    schema = {"type": "object", "properties": properties}
    for choice in ("auto", "required"):
        assert answers(served, TAGGED, **PLAIN, **with_schema(schema), tool_choice=choice)[2] == [ARGUMENTS]
    with pytest.raises(openai.BadRequestError, match="cannot enforce `tools`"):
        served.chat.create(**PLAIN, **with_schema(schema, strict=True))


def test_only_the_allowed_tools_may_be_called(served):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    assert answers(served, TAGGED, **ASKED, tool_choice=choice) == ("", TAGGED, [])


def test_the_settings_that_vllm_has(served):
    def content(said, messages=PLAIN["messages"], **settings):
        return answers(served, said, **PLAIN | {"messages": messages}, extra_body=settings)[1]

    assert content("a<|other|>b") == "ab"
    assert content("a<|other|>b", skip_special_tokens=False) == "a<|other|>b"
    assert content("axb", stop_token_ids=served.puppet.tokenizer.encode("x")) == "a"
    assert content("1x2x3x", stop="x", min_tokens=3) == "1x2"
    begun = [*PLAIN["messages"], {"role": "assistant", "content": "It is"}]
    assert content(" wet", begun, continue_final_message=True, add_generation_prompt=False) == " wet"
    assert served.puppet.heard.endswith("assistant: It is")
    long = [{"role": "user", "content": "1" * 2000 + "2345"}]
    assert (content("a", long, truncate_prompt_tokens=5), served.puppet.heard) == ("a", "12345")
    assert content("a", long, truncate_prompt_tokens=-1, max_tokens=24) == "a"
    assert len(served.puppet.heard) == 1000
    served.puppet.script = ""
    assert (
        served.chat.create(**PLAIN, max_tokens=7, extra_body={"min_tokens": 7}).usage.completion_tokens == 7
    )


def test_only_requests_of_one_salt_share_the_cache(served):
    def cached(**salt):
        asked = PLAIN | {"messages": [{"role": "user", "content": "7" * 40}]}
        return served.chat.create(**asked, extra_body=salt).usage.prompt_tokens_details.cached_tokens

    served.puppet.script = ""
    assert [cached(), cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 0, 32]


def test_what_newer_clients_send_is_accepted(served):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    extra = {"prompt_cache_options": {"mode": "implicit"}, "verbosity": "low"}
    assert answers(served, "a", **PLAIN | {"messages": [refused]}, extra_body=extra)[1] == "a"
    assert served.puppet.heard == "assistant: No."


def test_logprobs_give_the_bytes_of_half_a_character(served):
    served.puppet.script = "a語 the"
    entries = served.chat.create(**ASKED, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(it.bytes) for it in entries).decode() == "a語 the</s>"
    assert entries[1].token == r"bytes:\xe8"


def test_more_new_tokens_than_fit_are_refused_or_with_a_flag_cut(served, tmp_path):
    status, text = fetch(served.client, "chat/completions", PLAIN | {"max_tokens": 4096})
    assert (status, "export with a larger limit; `serve --fit-max-tokens`" in text) == (400, True)
    write_family(tmp_path, FAMILIES["qwen3"])
    with serving_puppet(tmp_path, context=64, fits_max_tokens=True) as small:
        small.puppet.script = "1" * 100
        answer = small.chat.create(**PLAIN, max_tokens=4096)
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (64, "length")


def test_a_template_that_knows_no_tools_is_told_of_them_and_of_their_results(tmp_path):
    tokenizer_files.vocabulary_and_merges(tmp_path)
    template = (
        "{% for m in messages %}{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) }}"
        "[{{ m.content }}]{% endfor %}"
    )
    tokenizer_files.amend(tmp_path, chat_template=template)
    with serving_puppet(tmp_path) as served:
        for choice in ("auto", "required"):
            assert answers(served, TAGGED, **ASKED, tool_choice=choice)[2] == [ARGUMENTS]
            assert json.dumps(TOOLS[0]["function"]) in served.puppet.heard
        message = served.chat.create(**ASKED).choices[0].message
        served.chat.create(
            **ASKED | {"messages": [*ASKED["messages"], message, {"role": "tool", "content": "wet"}]}
        )
        assert served.puppet.heard.endswith(f"Hello][{TAGGED}][<tool_response>wet</tool_response>]")


def test_a_checkpoints_own_templates_for_tools_and_for_answers_are_used(tmp_path):
    tokenizer_files.vocabulary_and_merges(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("with " + TEMPLATE + "<|go|>")
    calls = {"open": "<|do|>", "close": "<|done|>", "content": "python-call-list", "repeats": True}
    fields = {"thinking": {"open": "<|hm|>", "close": "<|so|>"}, "tool_calls": calls, "content": {}}
    tokenizer_files.amend(
        tmp_path,
        extra_special_tokens=["<|go|>", "<|hm|>", "<|so|>", "<|do|>", "<|done|>", "<|other|>"],
        response_template={"start_anchor": "<|go|>", "fields": fields},
    )
    with serving_puppet(tmp_path) as served:
        said = '<|hm|>Hm<|so|> So<|other|> <|do|>[rain(city="1é", days=2)]<|done|>'
        assert answers(served, said, **ASKED) == ("Hm", "So", [ARGUMENTS])
        assert served.puppet.heard.startswith("with ")
        assert answers(served, "So <|do|>[rain(]<|done|>", **ASKED) == ("", "So <|do|>[rain(]<|done|>", [])
        assert answers(served, "Hi", **PLAIN) == ("", "Hi", [])
        assert served.puppet.heard == "<s>[INST] Hello [/INST]"


def test_run_and_python_give_the_same_split(tmp_path, monkeypatch):
    bundle, weights = exported(), tmp_path / "weights"
    shutil.copytree(bundle.with_name("checkpoint"), weights)
    (weights / "chat_template.jinja").write_text("{{ tools | length if tools }}{{ messages[-1].content }}")
    call = {"name": "rain", "arguments": '{"days": 2}'}
    said = '<think>Hm</think>So<tool_call>{"name": "rain", "arguments": {"days": 2}}</tool_call>'
    monkeypatch.setattr(hosting, "InputProcessor", Puppet)
    monkeypatch.setattr(Puppet, "script", said)
    with sharding.load(bundle, weights=weights) as model:
        answer = model.chat(PLAIN["messages"], tools=TOOLS, max_new_tokens=100)
    assert (answer.reasoning, answer.text, [it["function"] for it in answer.tool_calls]) == (
        "Hm",
        "So",
        [call],
    )
    given = json.dumps({"messages": PLAIN["messages"], "tools": TOOLS})
    command = ["run", bundle, "--weights", weights, "--messages", "-", "--max-new-tokens", 100]
    printed = shardc(*command, stdin=given)
    assert printed.stdout == 'So\n{"name": "rain", "arguments": {"days": 2}}\n'
    assert "Hm\n\n" in printed.stderr
    found = json.loads(shardc(*command, "--json", stdin=given).stdout)
    assert (found["reasoning"], found["text"], found["tool_calls"][0][0]["function"]) == (
        ["Hm"],
        ["So"],
        call,
    )


def test_pack_carries_the_template_for_tools(tmp_path):
    weights = shutil.copytree(exported().with_name("checkpoint"), tmp_path / "weights")
    (weights / "additional_chat_templates").mkdir()
    (weights / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    assert shardc("pack", exported(), "--weights", weights, "-o", tmp_path / "packed").exit_code == 0
    tokenizer = Tokenizer(SideFiles(open_bundle(tmp_path / "packed"), None))
    assert tokenizer.render(chat_of(PLAIN["messages"], TOOLS)) == f"{json.dumps(TOOLS)}user: Hello"
