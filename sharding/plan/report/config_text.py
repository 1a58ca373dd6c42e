"""A plan written out as a commented config, which plans to the same again."""

import hashlib
import os.path
from pathlib import Path

import yaml

from sharding.config.grammar import SCHEMA_FILE, VERSION
from sharding.config.memory import format_bytes, spell_memory, spell_rate
from sharding.config.stage_checks import spell_range
from sharding.config.types import Config, StageSpec
from sharding.hardware import Hardware, memory_of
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
        f"dtype: {plan.config.dtype}": "of activations and cache"
        + "; weights stay as stored" * (not plan.config.quantize),
        f"limits: {_flow(dict(plan.limits))}": "`tokens` is one pool for all rows"
        if "tokens" in plan.limits
        else "the cache holds batch x context tokens",
        memory: "each device's budget, where its stage gives none",
    }
    if quantize := plan.config.quantize:
        settings[f"quantize: {quantize.format}"] = "as they load, since the weights do not fit as stored"
    if figures := _figures(plan.config.hardware):
        settings[f"hardware: {figures}"] = "for the estimates"
    if plan.config.prompt_tokens:
        settings[f"prompt_tokens: {plan.config.prompt_tokens}"] = "of the prompts that the estimates take"
    if plan.config.replicas > 1:
        settings[f"replicas: {plan.config.replicas}"] = "copies of the stages below, which share the requests"
    # Beside a named card, other devices' guessed figures decided the layout, so they are there to correct.
    has_cards = any(memory_of(group.target) for group in plan.groups)
    stages = {
        f"  - {_stage(it.spec, common, plan.config.target, has_cards)}": _load(it) for it in plan.stages
    }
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
        *_commented(stages),
    ]
    return "\n".join(lines) + "\n"


def _stage(spec: StageSpec, common: int | None, usual: Target, with_figures: bool) -> str:
    keys = {"layers": spell_range(spec.layers), **_devices(spec, common, usual, with_figures)}
    if spec.expert_devices:
        keys["experts"] = _mapping(_devices(spec.expert_devices, None, spec.target, with_figures))
    elif spec.experts:
        keys["experts"] = "true"
    return _mapping(keys | ({"context": "true"} if spec.context else {}))


def _devices(spec: StageSpec, common: int | None, usual: Target, with_figures: bool) -> dict[str, str]:
    keys = {"devices": str(list(spec.devices))}
    if spec.shares:
        keys["shares"] = str(list(spec.shares))
    if isinstance(spec.memory, tuple):
        keys["memory"] = f"[{', '.join(map(spell_memory, spec.memory))}]"
    elif spec.memory and not common:
        keys["memory"] = spell_memory(spec.memory)
    if _spelled(spec.target) != _spelled(usual):
        keys["target"] = _spelled(spec.target)
    if with_figures and (figures := _figures(spec.hardware)):
        keys["hardware"] = figures
    return keys


def _figures(hardware: Hardware) -> str:
    keys = {
        "bandwidth": hardware.bandwidth and spell_rate(hardware.bandwidth, "B/s"),
        "compute": hardware.compute and spell_rate(hardware.compute, "FLOP/s"),
        "network": hardware.network and spell_rate(8 * hardware.network, "b/s"),
        "per_host": hardware.per_host,
    }
    given = {key: str(it) for key, it in keys.items() if it}
    return _mapping(given) if given else ""


def _mapping(keys: dict[str, str]) -> str:
    return f"{{{', '.join(f'{key}: {value}' for key, value in keys.items())}}}"


def _spelled(target: Target) -> str:
    return target.product or str(target)


def _load(stage: Stage) -> str:
    own, *experts = (format_bytes(max(it.total_bytes for it in group.devices)) for group in stage.groups)
    return f"up to {own} on a device" + "".join(f", and {it} of experts" for it in experts)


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
