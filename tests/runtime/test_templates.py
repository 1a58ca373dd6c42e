"""A chat template gets each message in the shape that it reads, and loses none."""

import json

import pytest

from sharding.errors import InputError
from sharding.runtime.inputs.chat import Chat, chat_of
from sharding.runtime.inputs.tokenizer import Tokenizer
from tests.runtime.test_text import files_in
from tests.support.checkpoints import write_tokenizer

TEXT = "{{ m.content }}"
PARTS = "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
FIRST_PART = "{{ m.content[0]['text'] + '' }}"
TURNS = [("system", "rule"), ("user", "ask"), ("assistant", "reply"), ("tool", "result"), ("user", "more")]


def each(body, which="messages"):
    return f"{{% for m in {which} %}}[{{{{ m.role }}}}:{body}]{{% endfor %}}"


def by_role(role, own, others):
    return each(f"{{% if m.role == '{role}' %}}{own}{{% else %}}{others}{{% endif %}}")


def chat(turns):
    return chat_of([{"role": role, "content": content} for role, content in turns])


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("templates"))
    tokenizer = Tokenizer(files_in(folder))

    def render(template, chat):
        tokenizer.loaded.chat_template = template
        return tokenizer.render(chat)

    return render


@pytest.mark.parametrize(
    "template",
    [
        each(TEXT),
        each(PARTS),
        each(FIRST_PART),
        by_role("tool", TEXT, PARTS),
        by_role("user", FIRST_PART, TEXT),
    ],
    ids=["text", "parts", "first part", "parts but for tools", "parts only for users"],
)
def test_texts_and_parts_give_the_same_prompt(render, template):
    wanted = "".join(f"[{role}:{text}]" for role, text in TURNS)
    assert render(template, chat(TURNS)) == wanted
    assert render(template, chat((role, [{"type": "text", "text": it}]) for role, it in TURNS)) == wanted


def test_several_parts_are_joined_only_for_a_template_that_reads_text(render):
    parts = chat([("user", [{"text": "a"}, {"text": "b"}])])
    assert (render(each(TEXT), parts), render(each(PARTS), parts)) == ("[user:a\nb]", "[user:ab]")


def test_a_known_role_may_be_in_any_case_and_a_models_own_is_kept(render):
    turns = [("Developer", "a"), (" USER ", "b"), ("Narrator", "c")]
    assert render(each(TEXT), chat(turns)) == "[system:a][user:b][Narrator:c]"


def test_a_system_message_that_the_template_skips_joins_its_neighbour(render):
    without = "messages if m.role != 'system'"
    assert render(each(TEXT, without), chat(TURNS[:2])) == "[user:rule\nask]"
    only_first = each(TEXT, "messages[:1]") + each(TEXT, without)
    assert render(only_first, chat([("system", "first"), *TURNS[:2]])) == "[system:first\nrule][user:ask]"


def test_any_other_message_that_would_be_lost_is_refused(render):
    with pytest.raises(InputError, match=r"leaves out messages\[3\], whose role is `tool`"):
        render(each(TEXT, "messages if m.role != 'tool'"), chat(TURNS))
    with pytest.raises(InputError, match=r"leaves out messages\[0\]"):
        render(each(TEXT), Chat.asking("this would be a Python list", images=[b""]))


def test_variables_reach_the_template_and_never_transformers_options(render):
    variables = {"mood": "calm", "tokenize": True, "conversation": [], "return_tensors": "pt"}
    asked = Chat(chat(TURNS[1:2]).messages, variables=variables)
    assert render("{{ mood }}{{ tokenize }}" + each(TEXT), asked) == "calm[user:ask]"


def test_the_template_of_a_processor_is_found(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": each(PARTS)}))
    assert Tokenizer(files_in(tmp_path)).render(Chat.asking("ask")) == "[user:ask]"
