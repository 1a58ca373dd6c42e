"""Turns whatever ends a command early into a message and an exit status."""

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from rich.cells import cell_len
from rich.text import Text

from sharding.errors import InputError, Position, ShardcError, did_you_mean

from .terminal import DOCUMENT_PRINTED, err, inert, print_json

WANTS_JSON = "shardc.wants_json"  # a key of click's `Context.meta`
SIGNALLED = 128  # shells report a death by signal N as 128 + N
EXCERPT_WIDTH = 100

_NOT_FOR_RUNNING = ("torch", "sympy", "iree.compiler", "iree-base-compiler")
_BAD_PATH = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP}


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds and cleans up as Ctrl-C does."""


@contextmanager
def reported(context: click.Context) -> Iterator[None]:
    """Report any failure of the block, and exit with its status."""
    try:
        with _sigterm_unwinds():
            yield
            sys.stdout.flush()
    except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise
    except BrokenPipeError:
        _drop_unwritten_output()
        context.exit(SIGNALLED + signal.SIGPIPE)
    except (Exception, KeyboardInterrupt) as cause:
        error = _explain(cause)
        with suppress(OSError):  # stdout or stderr may be the very thing that failed
            err.print(_render(error))
            if error.at and os.environ.get("GITHUB_ACTIONS") == "true":
                click.echo(_annotation(error, error.at), err=True)
            if context.meta.get(WANTS_JSON) and not context.meta.get(DOCUMENT_PRINTED):
                print_json(_document(error))
        _drop_unwritten_output()
        context.exit(error.status)


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _drop_unwritten_output() -> None:
    """Python flushes again at exit, and would complain and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _explain(cause: BaseException) -> ShardcError:
    match cause:
        case ShardcError():
            return cause
        case KeyboardInterrupt() | click.Abort():
            terminated = isinstance(cause, Terminated)
            error = ShardcError("terminated" if terminated else "interrupted")
            error.status = SIGNALLED + (signal.SIGTERM if terminated else signal.SIGINT)
            return error
        case click.ClickException():
            return _explain_usage(cause)
        case OSError():
            reason = _as_clause(cause.strerror or str(cause))
            kind = InputError if cause.errno in _BAD_PATH else ShardcError
            return kind(f"{cause.filename}: {reason}" if cause.filename else reason)
        case ModuleNotFoundError(name=str(name)) if name.startswith(_NOT_FOR_RUNNING):
            return ShardcError(
                f"this needs `{name}`, which is not installed",
                hint="`shardc-runtime` only runs bundles; install `shardc` in its place",
            )
        case MemoryError():
            return ShardcError("out of memory")
    err.print("".join(traceback.format_exception(cause)))
    return ShardcError(
        f"unexpected {type(cause).__name__}: {cause}",
        hint="this is a bug in shardc; please report it with the traceback above",
    )


def _explain_usage(cause: click.ClickException) -> InputError:
    context = cause.ctx if isinstance(cause, click.UsageError) else None
    see_help = f"see `{context.command_path} --help`" if context else None
    if isinstance(cause, click.NoSuchOption):
        nearest = did_you_mean(cause.option_name, cause.possibilities or ())
        return InputError(f"unknown option `{cause.option_name}`", hint=nearest or see_help)
    return InputError(_as_clause(cause.format_message()), hint=see_help)


def _as_clause(sentence: str) -> str:
    return (sentence[0].lower() + sentence[1:] if sentence[1:2].islower() else sentence).removesuffix(".")


def _render(error: ShardcError) -> Text:
    lines = [Text.assemble(("error:", "bold red"), " ", (error.message, "bold"))]
    if at := error.at:
        lines.append(Text.assemble(("  -->", "blue"), f" {at.file}:{at.line}"))
        if at.text.strip():
            lines += _excerpt(at)
    if error.hint:
        lines.append(Text.assemble(("hint:", "bold cyan"), " ", error.hint))
    return Text("\n").join(lines)


def _excerpt(at: Position) -> list[Text]:
    """The line, and carets under the stretch. Of a very long line, only the part around the stretch."""
    start = max(at.column - 1, 0)
    stop = start + min(max(at.length, 1), EXCERPT_WIDTH)
    text = at.text.rstrip().replace("\t", " ")
    before, marked, after = (inert(part) for part in (text[:start], text[start:stop], text[stop:]))
    if len(before) > EXCERPT_WIDTH:
        before = "..." + before[-EXCERPT_WIDTH:]
    if len(after) > EXCERPT_WIDTH:
        after = after[:EXCERPT_WIDTH] + "..."
    gutter = f"{at.line:>4} | "
    return [
        Text.assemble((gutter, "blue"), before, marked, after),
        Text.assemble(" " * cell_len(gutter + before), ("^" * max(cell_len(marked), 1), "bold red")),
    ]


def _document(error: ShardcError) -> dict[str, object]:
    at = error.at and {"file": error.at.file, "line": error.at.line, "column": error.at.column}
    return {"error": {"status": error.status, "message": error.message, "hint": error.hint, "at": at}}


def _annotation(error: ShardcError, at: Position) -> str:
    """A workflow command. GitHub finds the file by its path from the root of the checkout."""

    def escape(text: str, special: str) -> str:
        return inert("".join(f"%{ord(letter):02X}" if letter in special else letter for letter in text))

    path = Path(at.file).resolve()
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    file = path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else at.file
    message = f"{error.message}\nhint: {error.hint}" if error.hint else error.message
    file, message = escape(file, "%\r\n:,"), escape(message, "%\r\n")
    return f"::error file={file},line={at.line},col={at.column}::{message}"
