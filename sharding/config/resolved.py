"""A config as plain data in the config's own format, with nothing left to defaults."""

from collections.abc import Iterable, Mapping
from typing import Any

from sharding.config.grammar import VERSION
from sharding.config.quantize import spelled_quantize
from sharding.config.stage_checks import spell_range
from sharding.config.types import FLOAT8, Config, Rule, StageSpec


def resolved_config(config: Config, limits: Mapping[str, int], stages: Iterable[StageSpec]) -> dict[str, Any]:
    """It leaves out the paths, which are true only from where the config is, and the budgets."""
    optional = {
        "cache_dtype": "float8" if config.cache_dtype == FLOAT8 else config.cache_dtype,
        "inputs": ["text", "image"] * config.takes_images,
        "draft": "mtp" * config.drafts,
        "quantize": config.quantize and spelled_quantize(config.quantize),
        "hardware": {name: it for name, it in vars(config.hardware).items() if it},
    }
    return {
        "version": VERSION,
        "dtype": config.dtype,
        **{name: it for name, it in optional.items() if it},
        "limits": dict(sorted(limits.items())),
        "stages": [
            {
                "layers": spell_range(stage.layers),
                "devices": list(stage.devices),
                "target": stage.target.product or str(stage.target),
                "experts": stage.experts,
                "compiler_flags": list(stage.compiler_flags),
            }
            for stage in stages
        ],
        "rules": {rule.pattern: _spelled(rule) for rule in config.rules},
    }


def _spelled(rule: Rule) -> object:
    if rule.split is None:
        return "replicate"
    parts = rule.parts if isinstance(rule.parts, int) else list(rule.parts)
    follow = {"follow": rule.follow} if rule.follow else {}
    return {"split": rule.split, "unit": rule.unit, "parts": parts, **follow}
