import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import tokenizers
import transformers

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.frontends import tokenizing
from sharding.runtime.engine.sampling import Sampling
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.defaults import Defaults
from sharding.runtime.inputs.tokenizer import TextStream, Tokenizer
from tests.runtime import tokenizer_files
from tests.support.checkpoints import write_tokenizer

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}[{{ message.content | tojson }}]{% endgeneration %}
{% endfor %}
{% if tools is none and add_generation_prompt %}>{% endif %}"""


def files_in(folder):
    checkpoint = SimpleNamespace(
        location=str(folder), file=lambda name: folder / name if (folder / name).exists() else None
    )
    return SideFiles(None, SimpleNamespace(checkpoint=checkpoint))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kept_as", ["file", "string", "list"])
def test_a_chat_is_what_transformers_makes_of_it_and_the_prompt_stays_text(folder, kept_as):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if kept_as != "file":
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["chat_template"] = TEMPLATE if kept_as == "string" else named
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    prompt = "{{ 6 * 7 }} <b> & {% raw"
    reference = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    assert Tokenizer(files_in(folder)).encode(Chat.asking(prompt)) == reference["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_fails_or_reaches_out_is_refused(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=message):
        Tokenizer(files_in(folder)).encode(Chat.asking("hello"))


def test_missing_and_damaged_files_are_named(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="has no chat template"):
        Tokenizer(files_in(folder)).encode(Chat.asking("hello"))
    (folder / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer(files_in(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        Tokenizer(files_in(folder))


def test_a_tokenizer_saved_with_truncation_and_padding_does_neither(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert [len(Tokenizer(files_in(folder)).encode(text)) for text in ("ab", "abcdefgh")] == [2, 8]


def test_a_stream_holds_back_half_a_character_and_loses_nothing(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({it: i for i, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(files_in(tmp_path))
    stream = TextStream(tokenizer)
    assert [stream.add(token) for token in tokenizer.encode("aé語")[:-1]] == ["a", "", "é", "", ""]
    assert stream.rest() == "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(
    ("config", "generation", "ends"),
    [
        ({"eos_token_id": 2}, {"eos_token_id": [3, 4]}, {3, 4}),
        ({"eos_token_id": 0}, {}, {0}),
        ({"text_config": {"eos_token_id": 5}}, {}, {5}),
        ({"eos_token_id": None}, {}, set()),
    ],
)
def test_end_tokens(tmp_path, config, generation, ends):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert Defaults(files_in(tmp_path)).ends == ends


def test_only_a_server_takes_the_checkpoints_way_of_sampling(tmp_path):
    def defaults(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return Defaults(files_in(tmp_path))

    assert defaults().sampled() == Sampling(1.0)
    assert defaults(temperature=0.6, top_k=20).sampled() == Sampling(0.6, top_k=20)
    assert defaults(temperature=0.6, do_sample=False).sampled() == Sampling()
    assert defaults(top_p=7, repetition_penalty=1.1).greedy() == Sampling(repetition_penalty=1.1)


def test_a_library_that_lacks_a_method_is_not_blamed_on_the_file(folder, monkeypatch):
    library = SimpleNamespace(from_str=lambda _: SimpleNamespace())
    monkeypatch.setattr("tokenizers.Tokenizer", library)
    with pytest.raises(AttributeError, match="encode"):
        Tokenizer(files_in(folder)).encode("hello")


@pytest.fixture(scope="module", params=tokenizer_files.WRITERS)
def both(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tokenizer_files.WRITERS[request.param](folder)
    return Tokenizer(files_in(folder)), transformers.AutoTokenizer.from_pretrained(folder)


def test_text_and_chats_get_transformers_ids(both):
    tokenizer, reference = both
    for text in ("the river ran", " two  spaces\n", "é語 <extra> <s>the</s> mill", "a<extra>b"):
        assert tokenizer.encode(text) == reference(text)["input_ids"]
        chat = Chat([*Chat.asking(text).messages, {"role": "assistant", "content": "the mill"}] * 2)
        wanted = reference.apply_chat_template(chat.messages, add_generation_prompt=True)
        assert tokenizer.encode(chat) == wanted["input_ids"]
    assert reference.convert_tokens_to_ids("<extra>") in tokenizer.encode("a<extra>b")


def test_any_tokens_stream_as_transformers_decodes_them_after_the_prompt(both):
    tokenizer, reference = both
    random, prompt = np.random.default_rng(0), tokenizer.encode("the river ran past the mill")
    whole_characters = tokenizer.encode("é語 the mill's , boat isn't .")
    for _ in range(150):
        parts = [random.integers(len(reference), size=random.integers(6)).tolist() for _ in range(4)]
        tokens = [token for part in parts for token in (*part, *whole_characters[: random.integers(12)])]
        for before in ([], prompt):
            stream = TextStream(tokenizer, before)
            text = "".join(map(stream.add, tokens)) + stream.rest()
            opening, whole = (
                reference.decode(it, skip_special_tokens=True) for it in (before, before + tokens)
            )
            assert opening + text == whole


def test_a_changed_file_is_not_answered_from_the_cache(folder):
    assert len(Tokenizer(files_in(folder)).encode("<extra>")) == 7
    tokenizer_files.amend(folder, added_tokens_decoder={"101": {"content": "<extra>"}})
    assert Tokenizer(files_in(folder)).encode("<extra>") == [101]


def test_another_process_assembles_the_same_and_reports_its_refusal(folder):
    paths = {path.name: path for path in folder.iterdir()}
    made = (assemble(paths, "here") for assemble in (tokenizing._assemble, tokenizing._assemble_elsewhere))
    assert len({repr(msgspec.msgpack.decode(it)) for it in made}) == 1
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="transformers cannot load the tokenizer of here"):
        tokenizing._assemble_elsewhere(paths, "here")
