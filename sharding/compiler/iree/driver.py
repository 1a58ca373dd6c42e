"""Runs iree-compile in subprocesses, which end when shardc does."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from sharding.compiler.iree.diagnostics import failure
from sharding.errors import ShardcError
from sharding.targets import iree_program

# The watchdog leads the process group of every compiler and linker, and ends it when its stdin closes.
# The kernel closes that pipe however shardc ends, SIGKILL included.
_WATCHDOG = 'read -r _; rm -rf "$1"; kill -s KILL 0'


def compiler_program() -> Path:
    # The `iree-compile` on PATH is a Python wrapper, which costs an interpreter for each run.
    return iree_program("iree.compiler", "_mlir_libs/iree-compile")


class Compiler:
    """A runner of iree-compile processes, at most `jobs` at once, for use in a `with` block.

    Leaving the block kills the compilations that still run, and fails those that wait. So enter a thread pool
    that calls `run` first, and it is left last.
    """

    def __init__(self, jobs: int) -> None:
        self._slots = threading.Semaphore(jobs)
        self._starting = threading.Lock()
        self._open = False

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="shardc-", ignore_cleanup_errors=True)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "shardc-watchdog", self._scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        with self._starting:
            self._open = False
        self._watchdog.communicate()
        self._scratch.cleanup()

    def run(self, source: bytes, flags: Sequence[str], label: str) -> bytes:
        """Compiles MLIR text or bytecode, and gives the output. `label` names the source in errors."""
        with self._slots, self._start(flags, label) as process:
            try:
                output, log = process.communicate(source)
            except BaseException:
                process.kill()
                raise
        if process.returncode == 0:
            return output
        self._check_open(label)
        raise failure(label, source, flags, process.returncode, log.decode(errors="replace"))

    def _start(self, flags: Sequence[str], label: str) -> subprocess.Popen[bytes]:
        with self._starting:
            self._check_open(label)
            return subprocess.Popen(
                [compiler_program(), "-", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Symbolizing a crash's stack trace would take longer than most compilations.
                env={**os.environ, "TMPDIR": self._scratch.name, "LLVM_DISABLE_SYMBOLIZATION": "1"},
                process_group=self._watchdog.pid,
            )

    def _check_open(self, label: str) -> None:
        if not self._open:
            raise ShardcError(f"the compilation of {label} was cancelled")
