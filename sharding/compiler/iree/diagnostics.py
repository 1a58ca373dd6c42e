"""Boils the compiler's pages of output down to one error, and keeps the rest for a bug report."""

import hashlib
import linecache
import re
import shlex
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sharding.cache import save_reproducer
from sharding.errors import InputError, Position, ShardcError

SUMMARY_LENGTH = 300

_BAD_FLAG = re.compile(
    r"^\S*iree-compile: (Unknown command line argument '.*?'|for the \S+ option: .*|Too many positional .*)",
    re.MULTILINE,
)
_NEAREST_FLAG = re.compile(r"Did you mean '(--iree-.*)'\?")
_DIAGNOSTIC = re.compile(r"^(?:(.*?):(\d+):(?:(\d+):)? )?error: (.*)", re.MULTILINE)
_FATAL = re.compile(r"^(?:LLVM ERROR: |.*Assertion )(.*)", re.MULTILINE)


class CompilerError(ShardcError):
    """The compiler failed or crashed on its input."""


def flag_error(log: str) -> InputError | None:
    """The error, if the compiler stopped at its command line."""
    if not (bad := _BAD_FLAG.search(log)):
        return None
    nearest = _NEAREST_FLAG.search(log)
    return InputError(
        f"the compiler refuses a flag: {bad[1]}",
        hint=f"did you mean `{nearest[1]}`?" if nearest else "check `compiler_flags` in the config",
    )


def summary(log: str) -> str:
    """The first thing that went wrong, in one line."""
    diagnostic, fatal = _DIAGNOSTIC.search(log), _FATAL.search(log)
    text = diagnostic[4] if diagnostic else fatal[1] if fatal else log.strip().partition("\n")[0]
    return text if len(text) <= SUMMARY_LENGTH else text[:SUMMARY_LENGTH] + "..."


def failure(label: str, source: bytes, flags: Sequence[str], status: int, log: str) -> ShardcError:
    if error := flag_error(log):
        return error
    if status == -signal.SIGKILL:
        return ShardcError(
            f"the compiler was killed while compiling {label}",
            hint="the machine may be out of memory; try `--jobs 1`",
        )
    if status < 0:
        cause = f": {summary(log)}" if _DIAGNOSTIC.search(log) or _FATAL.search(log) else ""
        message = f"the compiler crashed on {label} ({signal.strsignal(-status)}){cause}"
    else:
        message = f"the compiler failed on {label}: {summary(log) or f'exit status {status}'}"
    return CompilerError(message, at=_python_position(log), hint=_keep(source, flags, log))


def _python_position(log: str) -> Position | None:
    diagnostic = _DIAGNOSTIC.search(log)
    if not diagnostic or not (diagnostic[1] or "").endswith(".py"):
        return None
    file, line, column = diagnostic[1], int(diagnostic[2]), int(diagnostic[3] or 0)
    text = linecache.getline(file, line).rstrip()
    start = max(column - 1, len(text) - len(text.lstrip()))
    return Position(file, line, start + 1, len(text) - start, text)


def _keep(source: bytes, flags: Sequence[str], log: str) -> str:
    name = hashlib.sha256(source + shlex.join(flags).encode()).hexdigest()[:16]
    command = shlex.join(["iree-compile", f"{name}.mlir", *flags, "-o", f"{name}.vmfb"])
    report = f"{command}\n\n{log}".encode()
    try:
        path = save_reproducer(name, source, report)
    except OSError:
        try:
            path = save_reproducer(name, source, report, Path(tempfile.mkdtemp(prefix="shardc-")))
        except OSError as error:
            return f"no reproducer could be saved: {error.strerror}"
    return f"the command and its whole output are in {path}, beside its input"
