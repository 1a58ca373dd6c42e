"""The safetensors files of `--inputs` and `--outputs`."""

import os
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from sharding.errors import InputError, ShardcError
from sharding.files import replace_file
from sharding.runtime.device.loaded import Values
from sharding.theta import Tensor
from sharding.theta.source import Folder

_MARK = {"shardc": "outputs"}


def read_inputs(path: Path) -> Values:
    if not path.is_file():
        raise InputError(f"--inputs {path} is not a file")
    try:
        ((_, storages),) = Folder(path.parent).headers([path.name])
    except InputError as error:
        raise InputError(
            f"cannot read {path} as a safetensors file: {error.message}",
            hint="write the inputs with `safetensors.numpy.save_file`",
        ) from None
    return {storage.key: Tensor.whole(storage).read() for storage in storages}


def check_outputs(path: Path, inputs: Path | None = None) -> None:
    """Refuse, before any work, a file that cannot be written or that holds anything but earlier outputs."""
    if path.exists() and not path.is_file():
        raise InputError(f"--outputs {path} is not a regular file")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write --outputs {path}: {folder} is not a writable folder")
    if not path.exists() or not path.stat().st_size:
        return
    if inputs and inputs.exists() and path.samefile(inputs):
        raise InputError(f"--outputs would overwrite {path}, which is an input", hint="name a new file")
    if not _holds_outputs(path):
        raise InputError(
            f"--outputs would overwrite {path}, which `shardc run` did not write",
            hint="choose another name, or remove it first",
        )


def _holds_outputs(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return bool(file.metadata() == _MARK)
    except (SafetensorError, OSError):
        return False


def write_outputs(path: Path, values: Values) -> None:
    """The file is whole or untouched, whatever happens."""
    if "__metadata__" in values:
        raise InputError("no safetensors file can hold a tensor `__metadata__`", hint="rename that output")
    try:
        replace_file(path, save({name: np.asarray(it, order="C") for name, it in values.items()}, _MARK))
    except OSError as error:
        raise ShardcError(f"cannot write {path}: {error.strerror}") from None
