"""What every command prints with: data on stdout, talk on stderr."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

DOCUMENT_PRINTED = "shardc.document_printed"  # a key of click's `Context.meta`
LOG_WIDTH = 160  # a log has no edge, and a table cut to 80 columns loses figures

# Control characters but tab and newline, those that reorder text, and the bytes of undecodable file names.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
allow_code_option = click.option(
    "--allow-code", is_flag=True, help="Let the model's `factory` be imported and run."
)


def inert(text: str) -> str:
    """The text with whatever a terminal would obey spelled as an escape."""
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


class PlainConsole(Console):
    """A console on which strings stay text. Style comes from `rich.text.Text`, never from markup."""

    def __init__(self, *, stderr: bool) -> None:
        stream = sys.stderr if stderr else sys.stdout
        width = None if stream.isatty() else LOG_WIDTH
        super().__init__(
            stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def render_str(self, text: str, **options: Any) -> Text:
        # Escaped before a table measures it, or the longer text would be cut.
        return super().render_str(inert(text), **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=inert(segment.text))

    def on_broken_pipe(self) -> None:
        # rich would exit with 1, which here means that a check failed.
        self.quiet = True
        raise BrokenPipeError


def _fill_closed_streams() -> None:
    """After `>&-`, the next file to be opened would take the stream's number and get its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


_fill_closed_streams()
out = PlainConsole(stderr=False)
err = PlainConsole(stderr=True)


def print_json(document: object) -> None:
    """Print the command's one document. A failure raised afterwards adds no second one."""
    strict = json.loads(json.dumps(document), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    click.echo(json.dumps(strict, indent=2))
    if context := click.get_current_context(silent=True):
        context.meta[DOCUMENT_PRINTED] = True


def warn(message: str) -> None:
    err.print(Text.assemble(("warning:", "bold yellow"), " ", message))


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


for _name in ("sharding.runtime.device", "sharding.theta"):
    logging.getLogger(_name).addHandler(_Warnings(logging.WARNING))


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield `report(text)`, which names the current step: a spinner on a terminal, a line each in a log."""
    if not sys.stderr.isatty() or err.is_dumb_terminal:
        yield lambda text: err.print(text, style="dim")
        return

    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("dots")
    with Live(spinner, console=err, transient=True, refresh_per_second=8, redirect_stdout=False):
        yield lambda text: spinner.update(text=Text(text))


def plain_table(columns: Iterable[str], figures: Iterable[str] = ()) -> Table:
    """A narrow terminal folds a cell: an ellipsis would hide part of a key or a number."""
    return Table(
        *(Column(name, justify="right" if name in figures else "left", overflow="fold") for name in columns),
        box=None,
        pad_edge=False,
    )
