"""The manual says what the config reader does."""

import re

import pytest

from sharding.config import load_config
from sharding.config.grammar import config_schema
from sharding.plan import check_budget
from tests.support.manual import PAGES, ROOT, blocks
from tests.support.plans import plan_of, write_smollm2_shape

EXAMPLES = {
    f"{page}-{number}": text
    for page in PAGES
    if page != "docs/layouts.md"  # tests/layouts plans those on their own models
    for number, text in enumerate(blocks(page, "yaml"))
    if "jobs:" not in text  # a workflow
}


@pytest.mark.parametrize("text", EXAMPLES.values(), ids=EXAMPLES)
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
    keys, page = set(keys_of(config_schema())), (ROOT / "docs/config.md").read_text()
    assert "follow" in keys
    assert {key for key in keys if f"`{key}`" not in page} == set()
