"""What holds while a model's own code runs: to build it, to trace it, or as a reference."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import torch

from sharding.errors import ShardcError
from sharding.ir.source_location import refusal
from sharding.trace.source_locations import innermost

_BUGS = (AttributeError, NameError)  # raised by shardc's own lines, these are no fault of a model
_META_HINT = "parameters are on `meta` while the module is built; make other tensors without them"


@contextmanager
def blaming_the_model() -> Iterator[None]:
    """Report a failure in a model's code at its line, with no traceback."""
    try:
        with _printing_to_stderr(), _without_fused_kernels():
            yield
    except ShardcError:
        raise
    except (Exception, SystemExit) as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        if isinstance(error, _BUGS) and frames[0][0].f_globals.get("__name__", "").startswith("sharding."):
            raise
        location = innermost(frames)
        first_line = next(iter(str(error).strip().splitlines()), "")
        hint = _META_HINT if "meta" in first_line or "incompatible tensor type" in first_line else None
        raise refusal(f"{type(error).__name__}: {first_line}", location, hint) from error


@contextmanager
def _without_fused_kernels() -> Iterator[None]:
    """torch runs its Transformer layers and LSTMs as single operators, which nothing else knows."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            torch.backends.nnpack.flags(enabled=False),  # choosing it would tie a convolution to batch < 16
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What a model prints, also from C or a child process, must not end up in a JSON document."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
