"""The page on configs says what the reader does."""

import re
from pathlib import Path

import pytest

from sharding.config import load_config
from sharding.config.grammar import config_schema
from sharding.plan import check_budget
from tests.support.plans import plan_of, write_smollm2_shape

PAGE = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("text", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_is_read_and_planned(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    if load_config(tmp_path / "example.yaml").model is None:
        plan = plan_of(write_smollm2_shape(tmp_path / "model"), re.sub("weights: .*", "", text))
        check_budget(plan)
        assert not plan.warnings


def keys_of(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        yield from keys_of(inner)


def test_every_key_is_described():
    keys = set(keys_of(config_schema()))
    assert "follow" in keys
    assert {key for key in keys if f"`{key}`" not in PAGE} == set()
