"""Estimated and measured speeds as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from sharding.config.memory import format_bytes

from .terminal import plain_table

if TYPE_CHECKING:
    from sharding.ir.estimate import Estimate
    from sharding.plan.ranking import Layout
    from sharding.runtime.bench import Measured

CEILINGS = "estimates are ceilings: they take the hardware at its full rate. `shardc bench` measures a bundle"


def _figures(speed: Estimate | Measured) -> list[str]:
    seconds = speed.first_token_seconds
    rates = (speed.decode_tokens_per_second, speed.batch_tokens_per_second)
    first = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
    return [first, *(f"{rate:,.{0 if rate >= 100 else 1}f} tokens/s" for rate in rates)]


def _names(speed: Estimate | Measured) -> list[str]:
    return [f"first token of {speed.prompt_tokens}", "decode, 1 row", f"decode, {speed.batch_rows} rows"]


def _bounds(estimate: Estimate) -> list[str]:
    return [estimate.first_token_bound, estimate.decode_bound, estimate.batch_bound]


def estimate_table(estimate: Estimate) -> RenderableType:
    table = plain_table(["", "estimate", "bound by"], ["estimate"])
    for row in zip(_names(estimate), _figures(estimate), _bounds(estimate), strict=True):
        table.add_row(*row)
    return Group(table, Text(CEILINGS, "dim"))


def bench_table(measured: Measured, estimate: Estimate | None) -> RenderableType:
    beside = [_figures(estimate), _bounds(estimate)] if estimate else []
    table = plain_table(["", "measured", *["estimate", "bound by"][: len(beside)]], ["measured", "estimate"])
    for row in zip(_names(measured), _figures(measured), *beside, strict=True):
        table.add_row(*row)
    absent = "there is no estimate: export with a named card as `target`, or with `hardware`"
    return table if estimate else Group(table, Text(absent, "dim"))


def ranking_table(layouts: Sequence[Layout]) -> RenderableType:
    speeds = [*_names(layouts[0].estimate)[:2], "decode, all rows", "rows"] if layouts[0].estimate else []
    table = plain_table(["pipeline x tensor", "fullest device", *speeds], ["fullest device", *speeds])
    for layout in layouts:
        fullest, estimate = format_bytes(max(it.peak_bytes for it in layout.plan.devices)), layout.estimate
        figures = [*_figures(estimate), str(estimate.batch_rows)] if speeds and estimate else []
        table.add_row(layout.name, fullest, *figures)
    return Group(table, Text(CEILINGS, "dim")) if speeds else table
