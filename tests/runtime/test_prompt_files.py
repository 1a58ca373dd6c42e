import json

import pytest

from sharding.errors import InputError
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.prompt_files import read_prompts

TURN = [{"role": "user", "content": "Hello"}]
ITEMS = ["text", {"prompt": "more"}, {"tokens": [1, 2]}, [3, 4], {"messages": TURN}, TURN]


def read(tmp_path, text):
    (tmp_path / "prompts").write_text(text)
    return read_prompts(str(tmp_path / "prompts"))


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, ITEMS)),
        json.dumps(ITEMS),
        json.dumps(ITEMS, indent=2),
        "\ufeff\r\n[" + ",\r\n".join(map(json.dumps, ITEMS)) + "]\r\n",
    ],
    ids=["lines", "array", "indented", "typed on Windows"],
)
def test_an_array_is_the_same_as_its_lines(tmp_path, text):
    assert read(tmp_path, text) == ["text", "more", [1, 2], [3, 4], Chat(TURN), Chat(TURN)]


@pytest.mark.parametrize(("value", "prompt"), [(TURN, Chat(TURN)), ([1, 2], [1, 2]), ({"prompt": "a"}, "a")])
def test_one_prompt_may_take_several_lines(tmp_path, value, prompt):
    assert read(tmp_path, json.dumps(value, indent=2)) == [prompt]


def test_a_fault_in_an_array_is_located(tmp_path):
    with pytest.raises(InputError, match="Expecting ',' delimiter") as caught:
        read(tmp_path, '[\n  "a"\n  "b"\n]')
    assert caught.value.at.line == 3
    with pytest.raises(InputError, match=r"in item 2, .*`promt`"):
        read(tmp_path, '[\n  "a",\n  {"promt": "b"}\n]')
