"""A plan written out as a commented config, which plans to the same again."""

import hashlib
import os.path
from pathlib import Path

import yaml

from sharding.config.grammar import SCHEMA_FILE, VERSION
from sharding.config.memory import format_bytes, spell_memory
from sharding.config.stage_checks import spell_range
from sharding.config.types import Config
from sharding.plan.report.own_files import check_replaceable, save
from sharding.plan.types import Plan, Stage
from sharding.targets import Target

_SEAL = "# Until this file is edited, `shardc init` may replace it: "


def blank_config(weights: str, output: Path | None) -> Config:
    """The defaults, for a config at `output` and weights that were named from the working directory."""
    return Config(output or Path("-"), _relocate(weights, output))


def draft_config(plan: Plan, layout: str, reason: str) -> str:
    budgets = {device.memory for device in plan.devices}
    common = budgets.pop() if len(budgets) == 1 else None
    memory = f"memory: {spell_memory(common)}" if common else "# memory: 24GiB"
    settings = {
        f"target: {_spelled(plan.config.target)}": "or cuda:sm_80, rocm:gfx942, ...; see `shardc targets`",
        f"dtype: {plan.config.dtype}": "of activations and cache; weights stay as stored",
        f"limits: {_flow(dict(plan.limits))}": "the cache holds batch x context tokens",
        memory: "each device's budget, where its stage gives none",
    }
    if per_host := plan.config.hardware.per_host:
        settings[f"hardware: {{per_host: {per_host}}}"] = "for the estimates"
    lines = [
        f"# yaml-language-server: $schema={SCHEMA_FILE}",
        f"# For completion in an editor, run `shardc schema > {SCHEMA_FILE}` beside this file.",
        f"version: {VERSION}",
        f"weights: {_quoted(plan.config.weights)}",
        "",
        *_commented(settings),
        "",
        f"# {plan.outline.family} with {plan.outline.layers} layers on {layout} devices (pipeline x tensor):",
        f"# {reason}.",
        "stages:",
        *_commented({_stage(stage, common, plan.config.target): _load(stage) for stage in plan.stages}),
    ]
    return "\n".join(lines) + "\n"


def _stage(stage: Stage, common: int | None, usual: Target) -> str:
    budget = stage.devices[0].memory
    memory = f", memory: {spell_memory(budget)}" if budget and not common else ""
    target = f", target: {_spelled(stage.target)}" * (_spelled(stage.target) != _spelled(usual))
    more = memory + target + ", experts: true" * stage.experts
    return f"  - {{layers: {spell_range(stage.layers)}, devices: {[d.id for d in stage.devices]}{more}}}"


def _spelled(target: Target) -> str:
    return target.product or str(target)


def _load(stage: Stage) -> str:
    return f"up to {format_bytes(max(device.total_bytes for device in stage.devices))} on a device"


def _commented(comments: dict[str, str]) -> list[str]:
    width = max(map(len, comments))
    return [f"{line:{width}}  # {comment}" for line, comment in comments.items()]


def _flow(value: object, style: str | None = None) -> str:
    text = yaml.safe_dump(
        value, default_flow_style=True, default_style=style, allow_unicode=True, width=2**30
    )
    return text.removesuffix("...\n").strip()


def _quoted(text: str) -> str:
    return _flow(text, None if text.isprintable() else '"')


def _relocate(weights: str, output: Path | None) -> str:
    if "://" in weights or weights.startswith("~") or os.path.isabs(weights):
        return weights
    # `..` is followed from where the config's folder really is. The weights' last name may be a link
    # into a Hugging Face cache, where its neighbours would be lost, so that one is kept.
    given = Path(weights)
    real = given.resolve() if given.name in ("", "..") else given.parent.resolve() / given.name
    relative = Path(os.path.relpath(real, (output.parent if output else Path()).resolve())).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative


def write_config(text: str, path: Path) -> None:
    check_replaceable(path, _is_sealed, "an unedited config from `shardc init`")
    save(path, _sealed(text))


def _sealed(text: str) -> str:
    return f"{text}\n{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:8]}\n"


def _is_sealed(text: str) -> bool:
    return text == _sealed(text.rpartition(f"\n{_SEAL}")[0])
