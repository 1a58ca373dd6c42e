"""Compiles Triton kernels in subprocesses, through the compile cache."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import msgspec

from sharding.cache import CompileCache, save_reproducer
from sharding.compiler.kernels.tensor_cores.sources import Binary, Source
from sharding.errors import ShardcError
from sharding.files import key_of

_PROGRAM = "sharding.compiler.kernels.triton_source"
_KERNELS_PER_JOB = 3  # fewer are not worth importing Triton again
# Triton takes its settings from variables that start like this, and they would change the bytes.
_SETTINGS = ("TRITON_", "MLIR_", "LLVM_", "AMDGCN_", "NVPTX_", "DISABLE_", "USE_IR_LOC")


class KernelCompiler:
    def __init__(self, release: str, cache: CompileCache, jobs: int = 1) -> None:
        self._release, self._cache, self._jobs = release, cache, jobs
        self._binaries: dict[Source, Binary] = {}

    def binaries(self, sources: Sequence[Source]) -> list[Binary]:
        for source in sources:
            if source not in self._binaries and (stored := self._cache.get(self._key(source))):
                self._binaries[source] = msgspec.msgpack.decode(stored, type=Binary)
        if missing := [source for source in sources if source not in self._binaries]:
            jobs = max(1, min(self._jobs, len(missing) // _KERNELS_PER_JOB))
            for source, binary in _compile([missing[job::jobs] for job in range(jobs)]).items():
                self._binaries[source] = binary
                self._cache.put(self._key(source), msgspec.msgpack.encode(binary))
        return [self._binaries[source] for source in sources]

    def _key(self, source: Source) -> str:
        return key_of(self._release, _code_digest(), repr(source))


def _compile(shares: Sequence[Sequence[Source]]) -> dict[Source, Binary]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    variables["TRITON_DISABLE_LINE_INFO"] = "1"  # it would name the folder that shardc is installed in
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    with tempfile.TemporaryDirectory(prefix="shardc-") as scratch, ExitStack() as running:
        jobs = []
        for number, share in enumerate(shares):
            given, made, log = (Path(scratch, f"{number}.{it}") for it in ("sources", "binaries", "log"))
            given.write_bytes(pickle.dumps(share))
            with open(given, "rb") as stdin, open(log, "wb") as stdout:
                command = [sys.executable, "-P", "-m", _PROGRAM, str(made)]
                process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stdout, env=variables)
            running.enter_context(process)
            running.callback(process.kill)
            jobs.append((process, share, made, log))
        binaries: dict[Source, Binary] = {}
        for process, share, made, log in jobs:
            if process.wait():
                raise _failure(share, log.read_bytes(), process.returncode)
            binaries.update(zip(share, pickle.loads(made.read_bytes()), strict=True))
        return binaries


def _failure(share: Sequence[Source], log: bytes, status: int) -> ShardcError:
    sources = "\n".join(map(repr, share))
    report = save_reproducer(key_of(sources)[:16], sources.encode(), log)
    found = re.search(r"(?i)\w*error: .{1,200}", log.decode(errors="replace"))
    reason = found[0] if found else f"exit status {status}"
    return ShardcError(
        f"Triton cannot compile a kernel for {share[0].architecture}: {reason}",
        hint=f"its report is in {report}; without the package `triton`, the plain kernels are used",
    )


@cache
def _code_digest() -> str:
    files = sorted(Path(__file__).parents[1].glob("triton_source/*.py"))
    return key_of(*(file.read_text() for file in files))
