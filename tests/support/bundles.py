"""Tiny real bundles. Their modules come from the run's compile cache, so each is compiled once."""

import functools
import os
import tempfile
from pathlib import Path

import yaml

from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc


def scratch_folder():
    """A new folder that goes when the run's other temporary files do."""
    return Path(tempfile.mkdtemp(dir=Path(os.environ["SHARDC_CACHE"]).parent))


def export(folder, weights, *flags, **config):
    """Write `plan.yaml` into the folder and export it to `bundle` beside it."""
    (folder / "plan.yaml").write_text(yaml.safe_dump({"weights": str(weights), **config}, sort_keys=False))
    result = shardc("export", folder / "plan.yaml", "-o", folder / "bundle", *flags)
    assert result.exit_code == 0, result.output
    return folder / "bundle"


@functools.cache
def exported(family="llama", pipeline=1, tensor=1, target="cpu"):
    """A bundle with its checkpoint at `../checkpoint`. It is shared: copy the parent folder to change it."""
    folder = scratch_folder()
    write_checkpoint(folder / "checkpoint", family, tokenizer=True)
    return export(folder, "checkpoint", parallel={"pipeline": pipeline, "tensor": tensor}, target=target)


@functools.cache
def quantized(family="llama", format="int4", tensor=2, dtype="float32", implementation="auto"):
    """Likewise, of a bfloat16 checkpoint under `quantize`."""
    folder = scratch_folder()
    sizes = {"num_hidden_layers": 2} if family in ("llama", "gpt2", "mixtral") else {}
    write_checkpoint(folder / "checkpoint", family, dtype="bfloat16", tokenizer=True, **sizes)
    settings = {"quantize": format, "parallel": {"tensor": tensor}, "implementation": implementation}
    return export(folder, "checkpoint", dtype=dtype, **settings)
