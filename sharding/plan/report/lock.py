"""A stable record of a plan, to keep in a repository and compare with later plans."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sharding.config.stage_checks import spell_range
from sharding.errors import CheckError, InputError, Position
from sharding.plan.report.own_files import read_back
from sharding.plan.report.weight_groups import (
    group_weights,
    spell_numbers,
    spell_placement,
    spell_ranges,
    spell_shape,
)
from sharding.plan.types import PlacedWeight, Plan, Stage
from sharding.theta.placement import Placement, Split

VERSION = 2
_CHECKPOINT = "checkpoint"  # the section that version 1 lacks
_MARK = "shardc_lock"
_REWRITE = "write it again with `shardc plan CONFIG --lock FILE`"

Fact = str | int | None
Lock = dict[str, dict[str, Fact]]  # by section; flat, so that each fact is one line of a diff


@dataclass(frozen=True)
class Change:
    """A fact that differs. None stands for one that is not there."""

    section: str
    fact: str
    locked: Fact
    planned: Fact


def make_lock(plan: Plan) -> Lock:
    model: dict[str, Fact] = {"family": plan.outline.family, "layers": plan.outline.layers}
    lock: Lock = {"model": model | {"dtype": plan.config.dtype}, "limits": dict(sorted(plan.limits.items()))}
    lock[_CHECKPOINT] = {**plan.config.identities}
    if plan.config.cache_dtype:
        lock["model"]["cache_dtype"] = plan.config.cache_dtype
    if plan.config.replicas > 1:
        lock["model"]["replicas"] = plan.config.replicas
    for stage in plan.groups:
        lock[stage.name] = {
            "layers": spell_range(stage.layers),
            "devices": spell_numbers(device.id for device in stage.devices),
            "target": str(stage.target),
            "compiler_flags": " ".join(stage.compiler_flags) or None,
            "cache heads": "; ".join(dict.fromkeys(map(_spell_shards, stage.states.values()))) or None,
        }
        if stage.splits_tokens:
            lock[stage.name]["cache split"] = "by tokens"
        lock[f"{stage.name} weights"] = dict(sorted(_weights(stage)))
    for device in plan.devices:
        lock[f"device {device.id}"] = {
            "weight_bytes": device.weight_bytes,
            "cache_bytes": device.cache_bytes,
            "memory_bytes": device.memory,
        }
    return lock


def _weights(stage: Stage) -> Iterator[tuple[str, Fact]]:
    """Which rule decided is left out: rewording the rules moves nothing."""
    variants: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for kind in group_weights(stage.weights.values()):
        variants[kind.pattern][_spell_weight(kind.example)] += kind.layers
    for pattern, layers_of in variants.items():
        for spelled, layers in layers_of.items():
            yield pattern + f" in layers {spell_numbers(sorted(layers))}" * (len(layers_of) > 1), spelled


def _spell_weight(placed: PlacedWeight) -> str:
    placement = placed.sharded.placement
    shards = f": {_spell_shards(placement)}" if isinstance(placement, Split) else ""
    return f"{spell_shape(placed.weight)}, {spell_placement(placed)}{shards}"


def _spell_shards(placement: Placement) -> str:
    return " | ".join(map(spell_ranges, placement.ranges)) if isinstance(placement, Split) else "all"


def render_lock(plan: Plan) -> str:
    return json.dumps({_MARK: VERSION, **make_lock(plan)}, indent=2, ensure_ascii=False) + "\n"


def is_lock(text: str) -> bool:
    """Also one that a merge conflict has broken."""
    return f'"{_MARK}":' in text


def read_lock(path: Path) -> Lock:
    try:
        document = json.loads(read_back(path))
    except OSError as error:
        hint = "write one with `shardc plan CONFIG --lock FILE`"
        raise InputError(f"cannot read the lock {path}: {error.strerror}", hint=hint) from None
    except json.JSONDecodeError as error:
        at = Position(str(path), error.lineno, error.colno, 1, error.doc.split("\n")[error.lineno - 1])
        raise InputError(f"{path} is not a lock: it is not JSON", at=at, hint=_REWRITE) from None
    except (RecursionError, ValueError):
        document = None
    version = document.pop(_MARK, None) if isinstance(document, dict) else None
    if isinstance(version, int) and version > VERSION:
        message = f"{path} is a lock of version {version}, and this shardc reads up to version {VERSION}"
        raise InputError(message, hint="upgrade shardc")
    with suppress(msgspec.ValidationError):
        if version in (1, VERSION):
            lock = msgspec.convert(document, Lock)
            return lock if version == 1 else {_CHECKPOINT: {}} | lock
    raise InputError(f"{path} is not a lock of a plan", hint=_REWRITE)


def compare(locked: Lock, planned: Lock) -> list[Change]:
    changes = []
    for section in (it for it in planned | locked if it != _CHECKPOINT or it in locked):
        old, new = locked.get(section, {}), planned.get(section, {})
        changes += [Change(section, fact, old.get(fact), new.get(fact)) for fact in new | old]
    return [change for change in changes if change.locked != change.planned]


def check_unchanged(changes: list[Change], path: Path) -> None:
    if changes:
        raise CheckError(
            f"the plan differs from {path} in {len(changes)} place{'s' * (len(changes) > 1)}",
            hint=f"if that is meant, record it with `--lock {path}`",
        )
