"""Compiles MLIR to IREE modules, through the compile cache."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from functools import cache
from importlib import metadata
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from sharding.cache import CompileCache
from sharding.compiler.iree.diagnostics import CompilerError
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.lower.parameter_names import with_names
from sharding.errors import ShardcError
from sharding.files import key_of
from sharding.ir.source_location import refusal

if TYPE_CHECKING:
    from sharding.compiler.lower.module import ModuleText

FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=true",
    # Hoisting would keep an expanded copy of a weight beside the stored one.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-opt-const-eval=false",
    "--iree-stream-partitioning-favor=max-concurrency",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-stack-allocation-limit=65536",  # half of an IREE worker's stack; attention needs it
    "--iree-vm-bytecode-module-strip-source-map",
)
_PHASE = "hal"  # by now the machine code is made, and the listing is still a string
_REWRITE_FILES = ("one_submission.py", "liveness.py", "step_functions.py", "step.mlir")


class ModuleBuilder:
    """A compiler of modules that works in the background and compiles nothing twice.

    A module is made in two parts. The first makes machine code and rewrites the host code, once for each
    distinct source. The second puts in the listing, which is the string of the parameters' names.
    """

    def __init__(self, compiler: Compiler, pool: Executor, cache: CompileCache) -> None:
        self._compiler, self._pool, self._cache = compiler, pool, cache
        self._version = metadata.version("iree-base-compiler")
        self._modules: dict[str, Future[bytes]] = {}
        self._code: dict[str, bytes] = {}
        self._making_code: dict[str, Lock] = {}
        self.compiled: list[str] = []  # the labels of the modules that no cache had

    def cached(self, digest: str, listing: str, flags: Sequence[str]) -> Future[bytes] | None:
        """The module, if the cache has it or it is already being compiled."""
        key = self._key(digest, listing, flags)
        if key not in self._modules and (module := self._cache.get(key)) is not None:
            self._modules[key] = Future()
            self._modules[key].set_result(module)
        return self._modules.get(key)

    def build(
        self, source: ModuleText, listing: str, flags: Sequence[str], driver: str, label: str
    ) -> Future[bytes]:
        """Starts to compile a module. `flags` name a target of this `driver`, and `label` is for errors."""
        if module := self.cached(source.digest, listing, flags):
            return module
        self.compiled.append(label)
        key, code_key = self._key(source.digest, listing, flags), self._key(source.digest, None, flags)
        making_code = self._making_code.setdefault(code_key, Lock())

        def compile_module() -> bytes:
            with making_code:
                if code_key not in self._code:
                    self._code[code_key] = self._cache.get(code_key) or self._make_code(
                        source, flags, driver, label, code_key
                    )
            named = with_names(self._code[code_key], listing)
            module = self._compiler.run(named, [*FLAGS, *flags, f"--compile-from={_PHASE}"], label)
            self._cache.put(key, module)
            return module

        self._modules[key] = self._pool.submit(compile_module)
        return self._modules[key]

    def _make_code(
        self, source: ModuleText, flags: Sequence[str], driver: str, label: str, key: str
    ) -> bytes:
        from sharding.compiler.iree import one_submission  # it loads IREE's compiler library

        flags = [*FLAGS, *flags, *one_submission.FLAGS, f"--compile-to={_PHASE}"]
        try:
            compiled = self._compiler.run(source.text.encode(), flags, label)
        except ShardcError as error:
            raise self._failing_operator(error, source, flags) or _with_source_location(
                error, source
            ) from None
        code = one_submission.in_one_submission(compiled, driver)
        self._cache.put(key, code)
        return code

    def _failing_operator(
        self, error: ShardcError, source: ModuleText, flags: Sequence[str]
    ) -> ShardcError | None:
        """Finds the operator at fault. A crash names no line, so each that IREE lowers is compiled alone."""
        if not isinstance(error, CompilerError):
            return None
        line = error.at and error.at.line
        for operator in sorted(source.operators, key=lambda op: not op.location or op.location.line != line):
            try:
                self._compiler.run(operator.text.encode(), flags, f"`{operator.name}`")
            except CompilerError as cause:
                hint = f"write it with other operators; {cause.hint}"
                return refusal(
                    f"IREE cannot compile `{operator.name}` with these arguments", operator.location, hint
                )
        return None

    def _key(self, digest: str, listing: str | None, flags: Sequence[str]) -> str:
        return key_of(self._version, _rewrite_digest(), digest, listing, [*FLAGS, *flags])


@cache
def _rewrite_digest() -> str:
    """A part of every cache key, since a module's source does not show how its host code is rewritten."""
    return key_of(*(Path(__file__).with_name(name).read_text() for name in _REWRITE_FILES))


def _with_source_location(error: ShardcError, source: ModuleText) -> ShardcError:
    """Adds the full path and the function to an error, as the MLIR names only a file and a line."""
    for location in source.locations:
        if error.at and (error.at.file, error.at.line) == (os.path.basename(location.file), location.line):
            return ShardcError(
                f"in `{location.function}`, {error.message}", at=location.position, hint=error.hint
            )
    return error
