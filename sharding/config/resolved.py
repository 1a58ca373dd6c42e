"""A config as plain data in the config's own format, with nothing left to defaults."""

from collections.abc import Iterable, Mapping
from typing import Any

from sharding.config.grammar import VERSION
from sharding.config.quantize import spelled_quantize
from sharding.config.stage_checks import spell_range
from sharding.config.types import FLOAT8, Config, Rule, StageSpec
from sharding.hardware import Hardware


def resolved_config(config: Config, limits: Mapping[str, int], stages: Iterable[StageSpec]) -> dict[str, Any]:
    """It leaves out the paths, which are true only from where the config is, and the budgets."""
    optional = {
        "cache_dtype": "float8" if config.cache_dtype == FLOAT8 else config.cache_dtype,
        "inputs": ["text", "image"] * config.takes_images,
        "draft": "mtp" * config.drafts,
        "quantize": config.quantize and spelled_quantize(config.quantize),
        "hardware": _figures(config.hardware),
        "replicas": config.replicas if config.replicas > 1 else None,
        "prompt_tokens": config.prompt_tokens,
    }
    return {
        "version": VERSION,
        "dtype": config.dtype,
        **{name: it for name, it in optional.items() if it},
        "limits": dict(sorted(limits.items())),
        "stages": [
            {
                "layers": spell_range(stage.layers),
                **_devices(stage),
                "experts": _devices(stage.expert_devices) if stage.expert_devices else stage.experts,
                "compiler_flags": list(stage.compiler_flags),
                **({"context": True} if stage.context else {}),
            }
            for stage in stages
        ],
        "rules": {rule.pattern: _spelled(rule) for rule in config.rules},
    }


def _devices(group: StageSpec) -> dict[str, Any]:
    optional = {"shares": list(group.shares), "hardware": _figures(group.hardware)}
    return {
        "devices": list(group.devices),
        "target": group.target.product or str(group.target),
        **{name: it for name, it in optional.items() if it},
    }


def _figures(hardware: Hardware) -> dict[str, Any]:
    given = {name: it for name, it in vars(hardware).items() if it}
    return given | ({"latency": f"{hardware.latency * 1e9:.3f}ns"} if hardware.latency else {})


def _spelled(rule: Rule) -> object:
    if rule.split is None:
        return "replicate"
    parts = rule.parts if isinstance(rule.parts, int) else list(rule.parts)
    follow = {"follow": rule.follow} if rule.follow else {}
    return {"split": rule.split, "unit": rule.unit, "parts": parts, **follow}
