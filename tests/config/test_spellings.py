"""However a config is saved or typed, it means what its writer meant."""

import codecs
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from sharding.config import load_config, parse_rules
from sharding.config.memory import parse_memory, spell_memory
from sharding.config.types import Config, Factory, InputSpec, Parallel, Rule, StageSpec
from sharding.targets import Target

GOLDEN = Path(__file__).parent.parent / "golden"
CLEAN = """\
weights: modèle
target: cpu
dtype: bfloat16
memory: 80GiB
limits:
  batch: 2
  context: 1000
stages:
  - {layers: 0-11, devices: [0, 1], experts: false}
  - {layers: 12, devices: [2, 10], experts: false}
rules:
  "*.a.weight": {split: 1, unit: 2 * head_dim}
  "*.b.weight": {split: 1, unit: 2 * head_dim}
  norm.weight: replicate
"""


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "plan.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_config(tmp_path / "plan.yaml")

    return load


SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "no last newline": CLEAN.rstrip(),
    "comments": "# a plan\n\n" + CLEAN.replace("\n", "  # why\n"),
    "tabs between tokens": CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n\t# why\n"),
    "document marks": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "indented": "".join(f"    {line}\n" for line in CLEAN.splitlines()),
    "JSON": json.dumps(yaml.safe_load(CLEAN), indent=2),
    "JSON indented by tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "block style": yaml.safe_dump(yaml.safe_load(CLEAN), sort_keys=False),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving(load, way):
    assert load(SAVED[way]) == load(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("batch: 2", 'batch: "2"'),
        ("batch: 2", 'batch: "2 "'),
        ("batch: 2", "batch: 2.0"),
        ("batch: 2", '"batch": +2'),
        ("context: 1000", "context: 1_000"),
        ("[2, 10]", "[2, 010]"),
        ("80GiB", "80 GiB"),
        ("80GiB", "80gib"),
        ("80GiB", "80Gi"),
        ("80GiB", "0.078125TiB"),
        ("80GiB", "85899345920"),
        ("cpu", "CPU"),
        ("bfloat16", "BFloat16"),
        ("0-11", "0 - 11"),
        ("0-11", "0\N{EN DASH}11"),
        ("layers: 12", "layers: 12-12"),
        ("false", "no"),
        ("false", "False"),
        ("2 * head_dim", "2*head_dim"),
        ("replicate", "Replicate"),
        ("weights:", "version: 1\nweights:"),
        ("weights:", "compiler_flags:\nweights:"),
        ("modèle", "|\n  modèle"),
    ],
)
def test_ways_of_typing(load, clean, typed):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


def test_anchors_and_merge_keys(load):
    merged = (
        CLEAN.replace("- {layers: 0-11", "- &first {layers: 0-11")
        .replace(
            "{layers: 12, devices: [2, 10], experts: false}", "{layers: 12, <<: *first, devices: [2, 10]}"
        )
        .replace('a.weight": {', 'a.weight": &cut {')
        .replace('b.weight": {split: 1, unit: 2 * head_dim}', 'b.weight": *cut')
    )
    assert merged.count("*first") == merged.count("*cut") == 1
    assert load(merged) == load(CLEAN)


@pytest.mark.parametrize("name", ["no", "010", "16:32", "1.10", "2024-01-01", "8e10"])
def test_text_is_never_retyped(load, name):
    config = load(f"weights: {name}\nrules:\n  {name}: replicate")
    assert (config.weights, config.rules[0].pattern) == (name, name)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("80GB", 80 * 10**9), ("8e10", 80 * 10**9), ("1.5GiB", 3 * 2**29), ("512 MiB", 2**29), ("1001", 1001)],
)
def test_memory(load, text, nbytes):
    assert load(f"weights: m\nmemory: {text}").memory == nbytes
    assert parse_memory(spell_memory(nbytes)) == nbytes


def test_weights_are_relative_to_the_config(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert load("weights: a b/c").weights_location == str(tmp_path / "a b" / "c")
    assert load("weights: /data/m").weights_location == "/data/m"
    assert load("weights: ~/m").weights_location == "/home/someone/m"
    assert load("weights: hf://org/name@v1").weights_location == "hf://org/name@v1"


def test_a_family_file_has_rules_beside_keys_of_its_own(tmp_path):
    path = tmp_path / "family.yaml"
    path.write_text('own: [1]\nexpert_rules:\n  "*.w": {split: experts}\n')
    assert parse_rules(path) == ()
    assert parse_rules(path, "expert_rules") == (Rule("*.w", "experts"),)


def test_version_1_is_still_read():
    path, cpu, flags = GOLDEN / "config-v1.yaml", Target("cpu", "x86-64-v3"), ("--iree-opt-level=O2",)
    first = StageSpec(range(3), (0, 1), cpu, 2**30, False, flags)
    last = StageSpec(range(3, 4), (2,), Target("cuda", "sm_80"), 2 * 10**9, False)
    assert load_config(path) == Config(
        path=path,
        weights="model",
        dtype="bfloat16",
        limits={"batch": 2, "context": 500},
        rules=(
            Rule("model.embed_tokens.weight", None),
            Rule("*.1.mlp.down_proj.weight", 0, unit="2 * head_dim"),
            Rule("*.mlp.up_proj.weight", 0, parts=("intermediate",), follow="gate_proj.weight"),
        ),
        target=cpu,
        compiler_flags=flags,
        stages=(first, replace(last, compiler_flags=(*flags, "--iree-opt-level=O3"))),
        memory=2**30,
    )


def test_an_own_module_of_version_1_is_still_read():
    path = GOLDEN / "config-v1-own-module.yaml"
    inputs = (
        InputSpec("x", ("batch", "frames", 32), "float32"),
        InputSpec("mask", ("batch", "frames"), "bool"),
    )
    assert load_config(path) == Config(
        path=path,
        weights="hf://example/net@v2",
        limits={"frames": 100},
        model=Factory(GOLDEN / "net.py", "build", "encoder.blocks", inputs),
        parallel=Parallel(2, 3),
    )


def test_an_anchor_may_be_used_again(load):
    assert load(
        "weights: m\nlimits: {batch: &n 2}\nparallel: {pipeline: &n 3, tensor: *n}"
    ).parallel == Parallel(3, 3)
