import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from sharding.config import load_config
from sharding.errors import InputError
from tests.support.cli import shardc
from tests.support.plans import write_smollm2_shape

ROOT = Path(__file__).parents[2]
SHIPPED = sorted((ROOT / "configs").rglob("*.yaml"))


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(shardc("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_a_shipped_config_refers_to_the_current_schema_and_passes_it(validator, path):
    reference = path.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    stale = "run `shardc schema > configs/shardc.schema.json`"
    assert json.loads((path.parent / reference).read_text()) == validator.schema, stale
    validator.validate(yaml.safe_load(path.read_text()))


def test_what_init_writes_and_the_golden_configs_pass(validator, tmp_path):
    written = shardc("init", write_smollm2_shape(tmp_path), "--devices", 2, "--memory", "1GB,2GiB").stdout
    assert written.startswith("# yaml-language-server: $schema=shardc.schema.json\n")
    for text in (written, *(path.read_text() for path in (ROOT / "tests" / "golden").glob("config-v*.yaml"))):
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "paralel: {}",
        "version: 2",
        "parallel: {tensor: 0}",
        "dtype: int8",
        "memory: lots",
        "limits: {batch: none}",
        "stages: [{layers: 0-1}]",
        "stages: [{layers: a-b, devices: [0]}]",
        "parallel: {}\nstages: [{layers: 0, devices: [0]}]",
        "rules: {a: copy}",
        "rules: {a: {split: 0, unit: a + b}}",
        "model: {factory: net.py, layers: blocks, inputs: {x: {shape: [1]}}}",
    ],
)
def test_schema_and_reader_refuse_alike(validator, tmp_path, text):
    path = tmp_path / "plan.yaml"
    path.write_text(f"weights: m\n{text}")
    assert not validator.is_valid(yaml.safe_load(path.read_text()))
    with pytest.raises(InputError):
        load_config(path)
