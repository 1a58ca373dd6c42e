import json
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.runtime.engine.text import Codec, end_tokens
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
    assert Codec(files_in(folder), chat=True).encode([prompt]) == [reference["input_ids"]]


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
        Codec(files_in(folder), chat=True).encode(["hello"])


def test_missing_and_damaged_files_are_named(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="has no chat template"):
        Codec(files_in(folder), chat=True).encode(["hello"])
    (folder / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(InputError, match=r"tokenizer\.json is not a tokenizer"):
        Codec(files_in(folder), chat=False)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        Codec(files_in(folder), chat=False)


def test_a_tokenizer_saved_with_truncation_and_padding_does_neither(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert list(map(len, Codec(files_in(folder), chat=False).encode(["ab", "abcdefgh"]))) == [2, 8]


def test_a_stream_holds_back_half_a_character_and_loses_nothing(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({it: i for i, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    codec = Codec(files_in(tmp_path), chat=False)
    stream = codec.stream()
    assert [stream.add(token) for token in codec.encode(["aé語"])[0][:-1]] == ["a", "", "é", "", ""]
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
    assert end_tokens(files_in(tmp_path)) == ends


@pytest.mark.parametrize("lacking", ["from_buffer", "encode"])
def test_a_library_that_lacks_a_method_is_not_blamed_on_the_file(folder, monkeypatch, lacking):
    loaded = SimpleNamespace(no_truncation=lambda: None, no_padding=lambda: None)
    library = SimpleNamespace() if lacking == "from_buffer" else SimpleNamespace(from_buffer=lambda _: loaded)
    monkeypatch.setattr("sharding.runtime.engine.text.Tokenizer", library)
    with pytest.raises(AttributeError, match=lacking):
        Codec(files_in(folder), chat=False).encode(["hello"])
