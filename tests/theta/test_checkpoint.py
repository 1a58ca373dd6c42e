import json
import os
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from sharding import InputError, load_theta
from sharding.errors import Position

INDEX = "model.safetensors.index.json"
STRAY = {"w0": np.full(3, 9, np.float32)}
CONFIG = {"model_type": "llama", "note": 'é "type": {', "rope_scaling": {"type": "linear"}, "type": 1}


def firsts(location):
    return {key: tensor.read().flat[0] for key, tensor in load_theta(location).items()}


def edit_index(folder, **homes):
    homes = json.loads((folder / INDEX).read_text())["weight_map"] | homes
    index = {"weight_map": {key: home for key, home in homes.items() if home}, "metadata": {"total_size": 1}}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def test_a_folder_an_index_and_a_file_are_all_locations(indexed, monkeypatch):
    monkeypatch.chdir(indexed.parent)
    assert firsts("indexed") == firsts(indexed / INDEX) == {"w0": 0, "w1": 1, "w2": 2}
    assert firsts("indexed/part1.safetensors") == {"w1": 1}
    checkpoint = load_theta("./indexed/../indexed/part1.safetensors").checkpoint
    assert checkpoint.location == str(indexed / "part1.safetensors")
    assert checkpoint.config == {"model_type": "llama"}
    assert [file.name for file in checkpoint.files] == ["part1.safetensors"]
    assert checkpoint.file("config.json") == indexed / "config.json"
    assert checkpoint.file("tokenizer.json") is None
    with pytest.raises(InputError, match="outside the checkpoint"):
        checkpoint.file("../indexed/config.json")


@pytest.mark.parametrize(("stray", "warnings"), [("consolidated.safetensors", 0), ("model.safetensors", 1)])
def test_the_index_is_followed_past_other_files(indexed, stray, warnings):
    save_file(STRAY, indexed / stray)
    assert firsts(indexed) == {"w0": 0, "w1": 1, "w2": 2}
    assert len(load_theta(indexed).checkpoint.warnings) == warnings


@pytest.mark.parametrize("spoiled", ["part1.safetensors", INDEX])
def test_a_useless_index_beside_a_single_file_is_passed_over(indexed, spoiled):
    save_file(STRAY, indexed / "model.safetensors")
    (indexed / spoiled).unlink()
    (indexed / INDEX).touch()
    assert firsts(indexed) == {"w0": 9}
    assert "reading model.safetensors instead" in load_theta(indexed).checkpoint.warnings[0]


def test_config_may_name_the_weights(indexed, refusal):
    (indexed / "config.json").write_text('{"transformers_weights": "part2.safetensors"}')
    assert firsts(indexed) == {"w2": 2}
    (indexed / "config.json").write_text('{"transformers_weights": "../indexed/part2.safetensors"}')
    assert "`transformers_weights`" in refusal(indexed).message


def test_a_key_that_the_index_omits_and_a_wrong_total_are_harmless(indexed):
    save_file({"w2": np.ones(1), "more": np.ones(1)}, indexed / "part2.safetensors")
    edit_index(indexed, w0="./part0.safetensors")
    assert set(load_theta(indexed)) == {"w0", "w1", "w2", "more"}


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({"w3": "part3.safetensors"}, "puts `w3` in part3.safetensors, which does not exist"),
        ({"w3": "part0.safetensors"}, "puts `w3` in part0.safetensors, but it is in none of the files"),
        ({"w0": "part1.safetensors", "w1": "part0.safetensors"}, "but it is in part0.safetensors"),
        *(
            ({"w0": name}, "outside its folder")
            for name in ("../indexed/part0.safetensors", "/part0", "a/../../b", "..\\b", "C:b", "a\0", ".")
        ),
    ],
)
def test_an_index_that_disagrees_or_climbs_is_refused_at_its_line(indexed, refusal, homes, message):
    edit_index(indexed, **homes)
    error = refusal(indexed)
    assert message in error.message
    assert error.at.text.strip().startswith(f'"{next(iter(homes))}"')


def test_a_key_in_two_files_is_refused(indexed, refusal):
    save_file({"w2": np.ones(1), **STRAY}, indexed / "part2.safetensors")
    assert "`w0` is in both part0.safetensors and part2.safetensors" in refusal(indexed).message


@pytest.mark.parametrize(
    "text", ["{}", '{"weight_map": {}}', '{"weight_map": [1]}', '{"weight_map": {"a": 1}}']
)
def test_an_index_needs_a_weight_map(indexed, refusal, text):
    (indexed / INDEX).write_text(text)
    assert "needs a `weight_map`" in refusal(indexed).message


def test_the_symlinks_of_a_hub_cache_and_any_script_are_fine(indexed, tmp_path, refusal):
    snapshot = tmp_path / "my модели" / "snapshot"
    snapshot.mkdir(parents=True)
    (indexed / "part0.safetensors").rename(indexed / "重み\u3000 0.safetensors")
    edit_index(indexed, w0="重み\u3000 0.safetensors")
    for path in list(indexed.iterdir()):
        blob = path.rename(tmp_path / f"blob{path.stat().st_ino}")
        (snapshot / path.name).symlink_to(f"../../{blob.name}")
    assert firsts(snapshot) == {"w0": 0, "w1": 1, "w2": 2}
    assert load_theta(snapshot / "part1.safetensors").config == {"model_type": "llama"}
    (snapshot / "part1.safetensors").resolve().unlink()
    assert "part1.safetensors is a link to" in refusal(snapshot).message


@pytest.mark.parametrize(
    ("names", "message", "hint"),
    [
        ([], "has no safetensors weights", "model.safetensors"),
        (["pytorch_model.bin"], "has pytorch_model.bin, but no safetensors", "save_pretrained"),
        (["m.pt"], "has m.pt", "save_pretrained"),
        (["m.gguf"], "has m.gguf", "save_pretrained"),
        (["a.safetensors", "b.safetensors"], "a.safetensors, b.safetensors", "the one to use"),
        (["model-00001-of-00002.safetensors"], f"but no {INDEX}", "download the index"),
        (["adapter_model.safetensors"], "an adapter", "merge"),
    ],
)
def test_a_folder_without_clear_weights_is_refused(tmp_path, refusal, names, message, hint):
    for name in names:
        save_file(STRAY, tmp_path / name)
    error = refusal(tmp_path)
    assert message in error.message
    assert hint in error.hint


@pytest.mark.parametrize("name", ["net.safetensors", "model-00001-of-00001.safetensors"])
def test_a_lone_file_of_any_name_is_the_weights(tmp_path, name):
    save_file(STRAY, tmp_path / name)
    (tmp_path / f"._{name}").write_bytes(b"left by macOS")
    assert firsts(tmp_path) == {"w0": 9}
    assert load_theta(tmp_path).config == {}


def test_an_adapter_beside_the_weights_is_reported(indexed):
    (indexed / "adapter_config.json").write_text("{}")
    assert "is not applied" in load_theta(indexed).checkpoint.warnings[0]


def test_a_wrong_location_gets_a_hint(indexed, refusal, monkeypatch):
    monkeypatch.chdir(indexed.parent)
    assert refusal("indxed").hint == "did you mean `indexed`?"
    assert refusal("org/name").hint.endswith("write hf://org/name")
    assert "is not a path" in refusal("").message
    assert "does not exist" in refusal("x" * 5000).message
    os.mkfifo("pipe")
    assert "not a regular file" in refusal("pipe").message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_loads_as_editors_save_it(indexed, encoding, newline):
    path = indexed / "config.json"
    path.write_text(json.dumps(CONFIG, indent="\t", ensure_ascii=False) + "\n\n", encoding, newline=newline)
    checkpoint = load_theta(indexed).checkpoint
    assert checkpoint.config == CONFIG
    assert checkpoint.config_position("type") == Position(str(path), 7, 2, 6, '\t"type": 1')
    assert checkpoint.config_position("rope_scaling.type").line == 5
    assert checkpoint.config_position("llama") is None


def test_the_last_of_a_repeated_setting_counts_as_in_transformers(indexed):
    (indexed / "config.json").write_text('{"a": 1,\n"a": Infinity}')
    checkpoint = load_theta(indexed).checkpoint
    assert (checkpoint.config, checkpoint.config_position("a").line) == ({"a": float("inf")}, 2)


BAD_CONFIGS = {
    "is empty": (b" \n", None),
    "is an HTML page": (b"<html>", None),
    "is a git-lfs pointer": (b"version https://git-lfs.github.com/spec/v1", None),
    "is not Unicode": (b'{"a": "\xe9"}', None),
    "must hold a JSON object": (b"[]", 1),
    "is not valid JSON": (b'{\n"a": 1,\n// why\n"b": 2}', 3),
    "too many digits": (b'{"a": ' + b"9" * 5000 + b"}", None),
    "nested more than 32": (b'{"a":' * 33 + b"1" + b"}" * 33, None),
    "levels deep": (b"[" * 100_000, None),
    "larger than the limit of 10,000,000": (b" " * 10_000_001, None),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_bad_config_is_refused(indexed, refusal, message):
    data, line = BAD_CONFIGS[message]
    (indexed / "config.json").write_bytes(data)
    error = refusal(indexed)
    assert f"{indexed}/config.json" in error.message
    assert message in error.message
    assert (error.at and error.at.line) == line


def test_a_damaged_config_reads_as_json_does_or_is_refused(indexed, refusal):
    rng = random.Random(0)
    for _ in range(300):
        data = bytearray(json.dumps(CONFIG, indent=1).encode())
        data[rng.randrange(len(data))] = rng.choice(b' \n\0\xff\\"0,:[]{}a')
        (indexed / "config.json").write_bytes(data)
        try:
            expected = json.loads(data)
        except ValueError:
            refusal(indexed)
            continue
        checkpoint = load_theta(indexed).checkpoint
        assert checkpoint.config == expected
        assert all(checkpoint.config_position(key) for key in expected if key)
