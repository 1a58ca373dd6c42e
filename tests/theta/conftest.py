import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sharding import InputError, load_theta


@pytest.fixture
def save(tmp_path):
    """Write arrays as a checkpoint, and return its folder."""

    def write(arrays, config=None, folder="checkpoint"):
        folder = tmp_path / folder
        folder.mkdir(parents=True, exist_ok=True)
        save_file(arrays, folder / "model.safetensors")
        if config is not None:
            (folder / "config.json").write_text(json.dumps(config, indent=2))
        return folder

    return write


@pytest.fixture
def indexed(tmp_path):
    """A checkpoint of three files, where `w<N>` is full of N and lies in `part<N>.safetensors`."""
    folder = tmp_path / "indexed"
    folder.mkdir()
    for n in range(3):
        save_file({f"w{n}": np.full((32, 32), n, np.float32)}, folder / f"part{n}.safetensors")
    index = {"weight_map": {f"w{n}": f"part{n}.safetensors" for n in range(3)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def refusal():
    """The error that loading a location ends in."""

    def load(location, kind=InputError):
        with pytest.raises(kind) as caught:
            load_theta(location)
        return caught.value

    return load
