"""The comparisons. Each function measures what belongs together and yields its rows of the table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tests.support.sparse import write_sparse_llama

from . import checkpoints, peers
from .measuring import Figure, Finished, in_turns, rounded
from .workbench import Speed, Workbench

PROMPT_TOKENS, NEW_TOKENS = 128, 96


@dataclass(frozen=True)
class Row:
    what: str
    measured: Figure
    against: Figure | None = None
    at_least: float | None = None  # of the ratio, or of the figure if it stands alone
    at_most: float | None = None
    within: float | None = None  # how far the ratio may be from 1

    def cells(self) -> list[str]:
        if self.against:
            value, unit = self.measured.median / self.against.median, "x"
        else:
            value, unit = self.measured.median, f" {self.measured.unit}"
        goal = ""
        if self.at_least:
            goal = f"at least {self.at_least:g}{unit}: {'met' if value >= self.at_least else 'missed'}"
        elif self.at_most:
            goal = f"at most {self.at_most:g}{unit}: {'met' if value <= self.at_most else 'missed'}"
        elif self.within:
            goal = f"within {self.within:.0%}: {'met' if abs(value - 1) <= self.within else 'missed'}"
        ratio = rounded(value) + unit if self.against else ""
        return [self.what, str(self.measured), str(self.against or ""), ratio, goal]


def seconds(runs: Sequence[Finished]) -> Figure:
    return Figure([run.seconds for run in runs], "s")


def memory(runs: Sequence[Finished], less: float = 0) -> Figure:
    return Figure([run.peak_bytes / 1e6 - less for run in runs], "MB")


def decode(runs: Sequence[Speed]) -> Figure:
    return Figure([run.decode for run in runs], "tokens/s")


def prefill(runs: Sequence[Speed]) -> Figure:
    return Figure([run.prefill for run in runs], "tokens/s")


def sharktank(bench: Workbench) -> Iterator[Row]:
    (ours,) = in_turns(bench.repeats, bench.export(pipeline=2).cold)
    checkpoint = checkpoints.for_sharktank(bench.smollm2, bench.new_folder())
    theirs = [peers.sharktank_export(checkpoint, bench.new_folder())]  # once: it takes minutes
    yield Row("sharktank's export of 2 stages, against shardc's", seconds(theirs), seconds(ours), at_least=10)
    yield Row(
        "peak memory of the 2-stage export, against sharktank's", memory(ours), memory(theirs), at_most=0.6
    )


def depth(bench: Workbench) -> Iterator[Row]:
    models = [checkpoints.with_depth(bench.smollm2, layers, bench.new_folder()) for layers in (120, 12)]
    deep, shallow = in_turns(bench.repeats, *(bench.export(model).cold for model in models))
    yield Row("export at 120 layers, against 12", seconds(deep), seconds(shallow), at_most=1.5)


def size(bench: Workbench) -> Iterator[Row]:
    huge = bench.export(write_sparse_llama(bench.new_folder(), "405B"), pipeline=2, tensor=8)
    small = bench.export(write_sparse_llama(bench.new_folder(), "8B"), pipeline=2, tensor=2)
    plans, exports, small_exports = in_turns(bench.repeats, huge.plan, huge.cold, small.cold)
    yield Row("export of 405B on 2x8, against 8B on 2x2", seconds(exports), seconds(small_exports), at_most=2)
    yield Row("peak memory of the 405B export", memory(exports), at_most=1500)
    yield Row("plan of 405B on 2x8", seconds(plans), at_most=1)
    yield Row("peak memory of the 405B plan", memory(plans), at_most=150)


def stages(bench: Workbench) -> Iterator[Row]:
    two = bench.export(pipeline=2)
    many, few, unchanged = in_turns(bench.repeats, bench.export(pipeline=8).cold, two.cold, two.again)
    yield Row("export of 8 stages, against 2", seconds(many), seconds(few), at_most=2)
    yield Row("unchanged export, against cold", seconds(unchanged), seconds(few), at_most=0.1)


def experts(bench: Workbench) -> Iterator[Row]:
    models = [checkpoints.with_experts(count, bench.new_folder()) for count in (128, 8)]
    many, few = in_turns(bench.repeats, *(bench.export(model).cold for model in models))
    yield Row("export of a Mixtral with 128 experts, against 8", seconds(many), seconds(few))


def manifest(bench: Workbench) -> Iterator[Row]:
    export = bench.export(
        checkpoints.with_experts(256, bench.new_folder(), 60, fp8=True), pipeline=4, tensor=16
    )
    export.cold()
    size = Figure([(export.folder / "bundle/manifest.json").stat().st_size / 1e6], "MB")
    yield Row("manifest of 60 layers of 256 FP8 experts on 4x16", size, at_most=2)


def deepseek(bench: Workbench) -> Iterator[Row]:
    export = bench.export(checkpoints.deepseek_v3(bench.new_folder()), pipeline=4, tensor=8)
    exports, plans = in_turns(bench.repeats, export.cold, export.plan)
    yield Row("export of DeepSeek V3 on 4x8", seconds(exports), at_most=120)
    yield Row("peak memory of that export", memory(exports), at_most=2000)
    yield Row("a second plan of it", seconds(plans), at_most=3)


def transformers(bench: Workbench) -> Iterator[Row]:
    exports = (bench.export(settings={"implementation": "transformers"}), bench.export())
    traced, built_in = _speeds(bench, *(export.generate for export in exports))
    for name, rate in (("prefill", prefill), ("decode", decode)):
        yield Row(
            f"{name} through transformers, against built in", rate(traced), rate(built_in), at_least=0.9
        )


def context(bench: Workbench) -> Iterator[Row]:
    long, short = _speeds(bench, *(bench.export(context=limit).generate for limit in (8192, 256)))
    yield Row("decode with `context: 8192`, against 256", decode(long), decode(short), at_least=0.9)


def batch(bench: Workbench) -> Iterator[Row]:
    generate = bench.export(batch=8, context=256).generate
    eight, one = _speeds(bench, partial(generate, rows=8), generate)
    yield Row("decode of 8 rows, against 1", decode(eight), decode(one))


def _speeds(bench: Workbench, *generators: Callable[[list[int], int], Speed]) -> list[list[Speed]]:
    prompt = bench.prompt(PROMPT_TOKENS)
    return in_turns(bench.repeats, *(partial(generate, prompt, NEW_TOKENS) for generate in generators))


COMPARISONS = {
    measure.__name__.replace("_", "-"): measure
    for measure in (
        sharktank,
        depth,
        size,
        stages,
        experts,
        manifest,
        deepseek,
        transformers,
        context,
        batch,
    )
}
