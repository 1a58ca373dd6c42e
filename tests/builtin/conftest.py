import functools
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The folder of a family's checkpoint, written once."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def edited(original, tmp_path):
    """A copy of a family's checkpoint, with other values in config.json, or with other tensors."""

    def edit(family, config=None, tensors=None):
        shutil.copytree(original(family), tmp_path, dirs_exist_ok=True)
        stored = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(stored | (config or {}), indent=2))
        if tensors:
            changed = tensors(load_file(original(family) / "model.safetensors"))
            save_file(changed, tmp_path / "model.safetensors", metadata={"format": "pt"})
        return tmp_path

    return edit
