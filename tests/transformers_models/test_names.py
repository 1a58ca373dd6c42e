"""shardc finds transformers' classes and functions by name, so a new release must not rename one unseen."""

import re
from pathlib import Path

import pytest
import transformers

from sharding.frontends.transformers.layers import indexed, quirks, recurrent
from sharding.frontends.transformers.multimodal.towers import TOWERS

MODELS = Path(transformers.__file__).with_name("models")


def source_of(folder):
    return (MODELS / folder / f"modeling_{folder}.py").read_text()


def calls(source, function):
    return re.search(rf"(?<!def )\b{function}\(", source)


@pytest.mark.parametrize("name", quirks.QUIRKS)
def test_a_quirk_has_its_class(name):
    folder, kind = name.split(".")
    assert f"\nclass {kind}(" in source_of(folder)


@pytest.mark.parametrize("model_type", quirks.FUNCTIONS)
def test_a_types_own_stand_ins_are_called_there(model_type):
    source = source_of(transformers.CONFIG_MAPPING[model_type].__module__.split(".")[-2])
    assert [name for name in quirks.FUNCTIONS[model_type] if not calls(source, name)] == []


def test_every_shared_stand_in_is_called_by_some_model():
    sources = [path.read_text() for path in MODELS.glob("*/modeling_*.py")]
    names = {**recurrent.STAND_INS, **indexed.STAND_INS}
    assert [name for name in names if not any(name in it and calls(it, name) for it in sources)] == []


def test_every_tower_has_its_types():
    types = {it for model_type, (_, towers) in TOWERS.items() for it in (model_type, *towers)}
    assert types <= set(transformers.CONFIG_MAPPING.keys())
