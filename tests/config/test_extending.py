"""`extends` and `--set`."""

import json
from pathlib import Path

import pytest

from sharding.config import load_config
from sharding.errors import InputError
from tests.support.cli import shardc
from tests.support.plans import write_smollm2_shape

BASE = """weights: model
parallel: {pipeline: 2, tensor: 3}
limits: {batch: 2, context: 64}
compiler_flags: [--a=1]
rules: {"*.up_proj.weight": replicate, "*.gate_proj.weight": replicate}
"""


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text(BASE)
    Path("deploy").mkdir()


def extended(text, *settings):
    Path("deploy/own.yaml").write_text(f"extends: ../base.yaml\n{text}")
    return load_config("deploy/own.yaml", settings)


def test_mappings_merge_lists_replace_and_paths_stay_with_their_file():
    config = extended('limits: {batch: 9}\ncompiler_flags: [--b=2]\nrules: {"*.up_proj.weight": {split: 0}}')
    assert (config.limits, config.compiler_flags) == ({"batch": 9, "context": 64}, ("--b=2",))
    assert Path(config.weights_location).resolve() == Path("model").resolve()
    assert [rule.pattern for rule in config.rules] == ["*.gate_proj.weight", "*.up_proj.weight"]


def test_stages_replace_parallel_and_set_reaches_into_them():
    text = "stages: [{layers: 0-9, devices: [0]}, {layers: 10-29, devices: [1]}]"
    config = extended(text, "stages.1.devices=[1, 2]", "weights=other", "rules.a.b=replicate")
    assert [stage.devices for stage in config.stages] == [(0,), (1, 2)]
    assert Path(config.weights_location).resolve() == Path("other").resolve()
    assert config.rules[-1].pattern == "a.b"
    assert not extended(text, "parallel.tensor=2").stages


@pytest.mark.parametrize(
    ("base", "own", "setting", "where", "message"),
    [
        ("weights: m\n\ndtype: float64", "", None, ("base.yaml", 3), "dtype"),
        (BASE, "limits: {batch: 0}", None, ("own.yaml", 2), "batch"),
        ("extends: deploy/own.yaml", "", None, ("base.yaml", 1), "leads back"),
        ("\nextends: none.yaml", "", None, ("base.yaml", 2), "none.yaml"),
        (BASE, "", "parallel.tensr=2", ("--set", 1), "tensr"),
        (BASE, "", "parallel.tensor=x", ("--set", 1), "tensor"),
        (BASE, "", "parallel", ("--set", 1), "KEY=VALUE"),
        (BASE, "", "compiler_flags.1=--c", ("--set", 1), "no item `1`"),
    ],
)
def test_an_error_names_the_place_that_holds_it(base, own, setting, where, message):
    Path("base.yaml").write_text(base)
    with pytest.raises(InputError, match=message) as caught:
        extended(own, *filter(None, [setting]))
    assert (Path(caught.value.at.file).name, caught.value.at.line) == where


def test_the_commands_take_settings_and_blame_a_flag_on_its_line():
    write_smollm2_shape(Path("model"))
    extended("")
    plan = json.loads(shardc("plan", "deploy/own.yaml", "--set", "parallel.tensor=1", "--json").stdout)
    assert [stage["devices"] for stage in plan["stages"]] == [[0], [1]]
    result = shardc("export", "deploy/own.yaml", "-o", "bundle", "--set", "dtype=bfloat16", "--json")
    at = json.loads(result.stdout)["error"]["at"]
    assert (result.exit_code, Path(at["file"]).name, at["line"]) == (2, "base.yaml", 4)
