"""The safetensors files of `--inputs` and `--outputs`."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from sharding.errors import InputError, ShardcError
from sharding.runtime.rank import Values


def read_inputs(path: Path) -> Values:
    if not path.is_file():
        raise InputError(f"--inputs {path} is not a file")
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two: exotic dtypes
        raise InputError(
            f"cannot read {path} as a safetensors file: {error}",
            hint="write the inputs with `safetensors.numpy.save_file`",
        ) from None


def check_outputs(path: Path, protect: Iterable[Path]) -> None:
    """Refuse, before any work, a file that cannot be written or that is one of the run's own inputs."""
    if path.exists() and not path.is_file():
        raise InputError(f"--outputs {path} is not a regular file")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write --outputs {path}: {folder} is not a writable folder")
    for kept in protect:
        if path.exists() and kept.exists() and path.samefile(kept):
            raise InputError(f"--outputs would overwrite {kept}, which is an input", hint="name a new file")


def write_outputs(path: Path, values: Values) -> None:
    """The file is whole or untouched, whatever happens."""
    real = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".shardc-") as folder:
            staged = Path(folder, "outputs")
            staged.write_bytes(save({name: np.asarray(it, order="C") for name, it in values.items()}))
            staged.replace(real)
    except OSError as error:
        raise ShardcError(f"cannot write {path}: {error.strerror}") from None
