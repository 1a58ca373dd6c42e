"""This checkout beside the last release."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from .measuring import execute, in_turns
from .rows import PROMPT_TOKENS, Row, decode, prefill, seconds
from .speed import NEW_TOKENS, ROWS
from .workbench import Export, Workbench

RELEASE = "2d82978"


def release(bench: Workbench) -> Iterator[Row]:
    """The release's code runs in this environment, so both have the same libraries."""
    source = bench.new_folder()
    execute("git", "-C", Path(__file__).parents[2], "archive", "--output", source / "all.tar", RELEASE)
    execute("tar", "-xf", source / "all.tar", "-C", source)
    (source / "cli").rename(source / "shardc_cli")
    program = (
        "env",
        f"PYTHONPATH={source}",
        sys.executable,
        "-Pc",
        "from shardc_cli.main import main; main()",
    )

    def both(export: Export) -> tuple[Export, Export]:
        (folder := bench.new_folder() / "config.yaml").write_text((export.folder / "config.yaml").read_text())
        return export, replace(export, folder=folder.parent, program=program)

    for name, export in (
        ("1 stage", bench.export()),
        ("2 stages of 2 ranks", bench.export(pipeline=2, tensor=2)),
    ):
        now, then = in_turns(bench.repeats, *(it.cold for it in both(export)))
        yield Row(
            f"the release's cold export of {name}, against today's", seconds(then), seconds(now), at_least=0.9
        )
    models = [(it.name, it.checkpoint, NEW_TOKENS[it.size]) for it in bench.models]
    for name, checkpoint, new in [*models, ("hybrid model", bench.small_model("hybrid"), 96)]:
        exports = both(bench.export(checkpoint, settings={"dtype": "bfloat16"}, batch=ROWS, context=512))
        for rows in (1, ROWS):
            now, then = in_turns(
                bench.repeats,
                *(partial(it.generate, bench.prompt(PROMPT_TOKENS), new, rows) for it in exports),
            )
            for what, rate in (("prefill", prefill), ("decode", decode)):
                yield Row(
                    f"{name}: {what} of {rows} at once, against the release",
                    rate(now),
                    rate(then),
                    at_least=0.9,
                )


COMPARISONS = {"release": release}
