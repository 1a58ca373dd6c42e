"""From a YAML file to a `Config`, with every check that needs no checkpoint."""

import os.path
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sharding.config.extending import read_extended, with_settings
from sharding.config.fields import Named, Values
from sharding.config.grammar import CONFIG, FILL, MAX_DEVICES, MAX_STARS, VERSION
from sharding.config.quantize import build_quantize
from sharding.config.rules import build_rules
from sharding.config.scalars import parse_integer
from sharding.config.stage_checks import check_stages
from sharding.config.stages import build_stage, hardware_in
from sharding.config.text import Text
from sharding.config.types import (
    DEFAULT_LIMITS,
    FLOAT8,
    Config,
    Factory,
    InputSpec,
    Parallel,
    Renaming,
    StageSpec,
)
from sharding.config.yaml_tree import Entries, Items, Node, Scalar, parse_tree
from sharding.errors import InputError, Position, did_you_mean


def load_config(path: str | Path, settings: Iterable[str] = ()) -> Config:
    """`settings` are those of `--set`."""
    root, files = read_extended(Path(path))
    return replace(_config(with_settings(root, settings, Path(path).parent), Path(path)), files=files)


def parse_config(text: Text) -> Config:
    return _config(parse_tree(text), Path(text.file))


def _config(root: Node, path: Path) -> Config:
    _check_version(root)
    top = CONFIG.read(root, "config")
    if "parallel" in top and "stages" in top:
        raise InputError(
            "`parallel` and `stages` cannot both be given",
            at=top.at("stages"),
            hint="keep `parallel` to have the layers cut for you, or `stages` to cut them yourself",
        )
    if "model" in top and top["implementation"] != "auto":
        message = f"`model` and `implementation: {top['implementation']}` name two different models"
        raise InputError(message, at=top.at("implementation"), hint="remove one of them")
    stages = tuple(build_stage(stage, top) for stage in top["stages"])
    check_stages(stages)
    parallel = _parallel(top["parallel"]) if "parallel" in top else Parallel()
    _check_replicas(top, stages, parallel)
    model = _factory(top["model"], path.parent) if "model" in top else None
    _check_limits(top)
    takes_images = "image" in (top["inputs"] or ())
    for key, asked, what in (
        ("inputs", "image" * takes_images, "take images"),
        ("draft", top["draft"], "draft"),
    ):
        if asked and (model or top["implementation"] == "builtin"):
            hint = f"remove `{'model' if model else 'implementation'}`, or `{asked}`"
            raise InputError(f"only transformers' models {what}", at=top.at(key), hint=hint)
    return Config(
        path=path,
        weights=top["weights"],
        dtype=top["dtype"],
        limits={limit.name: limit.value for limit in top["limits"] if limit.value != FILL},
        fills_memory=any(limit.value == FILL for limit in top["limits"]),
        cache_dtype=FLOAT8 if top["cache_dtype"] == "float8" else top["cache_dtype"],
        drafts=bool(top["draft"]),
        draft_at=top.at("draft") if top["draft"] else None,
        quantize=build_quantize(top["quantize"], top.at("quantize")),
        adapter=top["adapter"],
        adapter_at=top.at("adapter"),
        takes_images=takes_images,
        inputs_at=top.at("inputs") if takes_images else None,
        hardware=hardware_in(top),
        flags_at=dict(_flags_at([top, *top["stages"]])),
        rules=build_rules(top["rules"]),
        model=model,
        implementation=top["implementation"],
        target=top["target"],
        compiler_flags=top["compiler_flags"],
        parallel=parallel,
        replicas=top["replicas"],
        prompt_tokens=top["prompt_tokens"],
        stages=stages,
        memory=top["memory"],
        weights_at=top.at("weights"),
        memory_at=top.at("memory"),
        limits_at={limit.name: limit.at for limit in top["limits"]},
    )


def _check_version(root: Node) -> None:
    """Done first: a newer config may well have keys that this version would call misspelt."""
    entry = root.entries.get("version") if isinstance(root, Entries) else None
    if entry and isinstance(entry.value, Scalar) and (parse_integer(entry.value.text) or 0) > VERSION:
        raise InputError(
            f"this config is of version {entry.value.text}, and this shardc reads up to version {VERSION}",
            at=entry.value.at,
            hint="upgrade shardc",
        )


def _flags_at(holders: Iterable[Values]) -> Iterator[tuple[str, Position]]:
    for entry in filter(None, (it.node.entries.get("compiler_flags") for it in holders)):
        items = entry.value.items if isinstance(entry.value, Items) else ()
        yield from ((it.text, it.at) for it in items if isinstance(it, Scalar))


def _parallel(given: Values) -> Parallel:
    if (devices := given["pipeline"] * given["tensor"]) > MAX_DEVICES:
        raise InputError(
            f"`parallel` asks for {devices:,} devices, and the limit is {MAX_DEVICES:,}",
            at=given.at("tensor"),
            hint="the number of devices is pipeline x tensor",
        )
    return Parallel(
        pipeline=given["pipeline"],
        tensor=given["tensor"],
        experts=given["experts"],
        context=given["context"],
        pipeline_at=given.at("pipeline"),
        tensor_at=given.at("tensor"),
        experts_at=given.at("experts"),
    )


def _check_replicas(top: Values, stages: Iterable[StageSpec], parallel: Parallel) -> None:
    ids = (id for stage in stages for group in stage.groups for id in group.devices)
    each = max(ids, default=parallel.pipeline * parallel.tensor - 1) + 1
    if (devices := each * top["replicas"]) > MAX_DEVICES:
        raise InputError(
            f"{top['replicas']} replicas take {devices:,} devices, and the limit is {MAX_DEVICES:,}",
            at=top.at("replicas"),
            hint=f"each takes {each}",
        )


def _factory(given: Values, folder: Path) -> Factory:
    source, _, function = (word.strip() for word in given["factory"].rpartition(":"))
    if not given["inputs"]:
        hint = "name each argument of `forward`: `inputs: {x: {shape: [batch, 32]}}`"
        raise InputError("`inputs` is empty", at=given.at("inputs"), hint=hint)
    return Factory(
        source=folder / os.path.expanduser(source) if source.endswith(".py") else source,
        function=function,
        layers=given["layers"],
        inputs=tuple(_input(entry) for entry in given["inputs"]),
        at=given.at("factory"),
        layers_at=given.at("layers"),
        absolute=os.path.isabs(os.path.expanduser(source)),
        rename=tuple(map(_renaming, given["rename"])),
        minimums={entry.name: entry.value for entry in given["minimums"]},
    )


def _renaming(entry: Named[str]) -> Renaming:
    if not entry.value.count("*") <= entry.name.count("*") <= MAX_STARS:
        raise InputError(
            f"`{entry.name}: {entry.value}` under `rename` has too many `*`",
            at=entry.at,
            hint=f"the pattern takes up to {MAX_STARS}, and the new name no more than the pattern",
        )
    return Renaming(entry.name, entry.value, entry.at)


def _input(entry: Named[Values]) -> InputSpec:
    if not entry.name.isidentifier():
        hint = "an input is named as its argument of `forward` is"
        raise InputError(f"`{entry.name}` cannot be the name of an argument", at=entry.at, hint=hint)
    return InputSpec(entry.name, entry.value["shape"], entry.value["dtype"])


def _check_limits(top: Values) -> None:
    """Each dynamic size has a limit, and each limit bounds something."""
    inputs = top["model"]["inputs"] if "model" in top else ()
    dynamic = {size: entry for entry in inputs for size in entry.value["shape"] if isinstance(size, str)}
    names = [*DEFAULT_LIMITS, *(size for size in dynamic if size not in DEFAULT_LIMITS)]
    if "model" not in top:
        names += ["tokens", "step", "snapshots"]
    for limit in top["limits"]:
        if limit.value == FILL and (limit.name != "tokens" or "model" in top):
            raise InputError(
                f"`{limit.name}` cannot be `fill`", at=limit.at, hint="only a decoder's `tokens` can"
            )
        if limit.name not in names:
            hint = did_you_mean(limit.name.lower(), names) or f"the limits are {', '.join(names)}"
            raise InputError(f"unknown limit `{limit.name}`", at=limit.at, hint=hint)
    for least in top["model"]["minimums"] if "model" in top else ():
        if least.name not in dynamic:
            hint = did_you_mean(least.name, dynamic) or "name a dynamic size of `inputs`"
            raise InputError(f"no input has the size `{least.name}`", at=least.at, hint=hint)
        most = (DEFAULT_LIMITS | {it.name: it.value for it in top["limits"]}).get(least.name, least.value)
        if least.value > most:
            message = f"the minimum of `{least.name}` is more than its limit, {most}"
            raise InputError(message, at=least.at, hint="raise that under `limits`")
    bounded = [*DEFAULT_LIMITS, *(limit.name for limit in top["limits"])]
    for size, entry in dynamic.items():
        if size not in bounded:
            raise InputError(
                f"the size `{size}` of input `{entry.name}` has no limit",
                at=entry.value.at("shape"),
                hint=did_you_mean(size, bounded) or f"bound it: `limits: {{{size}: 1024}}`",
            )
