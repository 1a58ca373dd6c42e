import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.runtime.engine.capacity import Capacity, TooLong
from sharding.runtime.engine.generation import Options
from sharding.runtime.engine.request import Event
from sharding.runtime.engine.sampling import Sampling
from sharding.runtime.inputs.chat import Chat
from sharding.runtime.inputs.defaults import Defaults
from sharding.runtime.inputs.detokenizer import TextStream
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.inputs.tokenizer import Tokenizer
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


def capacity_of(context):
    return replace(Capacity(1, context, context, 16, 300), vocabulary=300)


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


def test_a_fault_of_the_library_is_not_blamed_on_the_file(folder):
    tokenizer = Tokenizer(files_in(folder))
    tokenizer.loaded = SimpleNamespace()
    with pytest.raises(AttributeError, match="encode"):
        tokenizer.encode("hello")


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


@pytest.mark.parametrize("unit", ["\N{REPLACEMENT CHARACTER}", "語", "the mill , "])
def test_a_stream_decodes_a_bounded_window_however_long_the_text(both, unit, monkeypatch):
    tokenizer, reference = both
    tokens, decode, lengths = tokenizer.encode(unit * 500), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda window: lengths.append(len(window)) or decode(window))
    stream = TextStream(tokenizer)
    assert "".join(map(stream.add, tokens)) + stream.rest() == reference.decode(
        tokens, skip_special_tokens=True
    )
    TextStream(tokenizer, before=tokens).add(tokenizer.ordinary_start[-1])
    assert max(lengths) < 80


def test_an_endless_run_of_stray_bytes_is_not_held_back(tmp_path):
    tokenizer_files.sentencepiece_model(tmp_path)
    tokenizer = Tokenizer(files_in(tmp_path))
    stream, stray = TextStream(tokenizer), tokenizer.loaded.convert_tokens_to_ids("<0x80>")
    text = "".join(stream.add(stray) for _ in range(1000))
    assert len(text) > 900
    assert text + stream.rest() == "\N{REPLACEMENT CHARACTER}" * 1000


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [("<s>", "ab", "stop"), ("b<s>c", "a", "stop"), ("<s>x", "abcd", "length"), ("bc", "a", "stop")],
)
def test_a_stop_string_may_be_or_hold_a_special_token(tmp_path, stop, text, finish):
    tokenizer_files.vocabulary_and_merges(tmp_path)
    processor = InputProcessor(files_in(tmp_path), capacity_of(64))
    (generation,) = processor.prepare("a", Options(stop=[stop]))
    tokens = processor.tokenizer.encode("ab<s>cd")
    for count, token in enumerate(tokens, start=1):
        if not generation.finish:
            ending = "length" if count == len(tokens) else None
            generation.advance(Event(generation.request, count, logits=None, token=token, finish=ending))
    assert (generation.text, generation.finish) == (text, finish)


def test_a_text_far_past_the_context_is_refused_before_it_is_tokenized_whole(folder, monkeypatch):
    tokenizer, lengths = Tokenizer(files_in(folder)), []
    encode, capacity = tokenizer.loaded.encode, capacity_of(2**17)
    monkeypatch.setattr(
        tokenizer.loaded, "encode", lambda it, **rest: lengths.append(len(it)) or encode(it, **rest)
    )
    with pytest.raises(TooLong):
        tokenizer.encode("a" * 16_000_000, capacity=capacity)
    assert sum(lengths) < 2**18
    assert len(tokenizer.encode("a" * 2**17, capacity=capacity)) == 2**17


@pytest.mark.parametrize("setting", [{"typical_p": 0.9}, {"eta_cutoff": 0.001}, {"epsilon_cutoff": 0.001}])
def test_a_way_of_sampling_that_is_not_applied_is_named(tmp_path, setting):
    (tmp_path / "generation_config.json").write_text(json.dumps(setting | {"top_h": None}))
    (warning,) = Defaults(files_in(tmp_path)).warnings
    assert warning.startswith(f"`{min(setting)}`")
