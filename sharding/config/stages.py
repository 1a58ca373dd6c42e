"""A stage as it is written, with what it inherits filled in."""

import math
from dataclasses import replace

from sharding.config.fields import Values
from sharding.config.types import StageSpec
from sharding.errors import InputError
from sharding.hardware import Hardware


def hardware_in(given: Values) -> Hardware:
    return Hardware(**given["hardware"].by_key) if "hardware" in given else Hardware()


def build_stage(given: Values, top: Values) -> StageSpec:
    stage = StageSpec(
        layers=given["layers"],
        devices=given["devices"],
        target=given["target"] or top["target"],
        memory=_for_each_device(given, "memory") or top["memory"],
        experts=given["experts"] is True,
        compiler_flags=top["compiler_flags"] + given["compiler_flags"],
        context=given["context"],
        shares=_shares(given),
        hardware=hardware_in(given),
        layers_at=given.at("layers"),
        devices_at=given.at("devices"),
        experts_at=given.at("experts"),
        memory_at=given.at("memory") or top.at("memory"),
    )
    if isinstance(given["experts"], Values):
        return replace(stage, expert_devices=_expert_devices(given["experts"], stage, top))
    return stage


def _expert_devices(given: Values, stage: StageSpec, top: Values) -> StageSpec:
    """Devices of another target inherit nothing that describes the stage's own."""
    target = given["target"] or stage.target
    is_alike = (target, target.product) == (stage.target, stage.target.product)
    inherited = stage.memory if isinstance(stage.memory, int) else top["memory"]
    return StageSpec(
        layers=stage.layers,
        devices=given["devices"],
        target=target,
        memory=_for_each_device(given, "memory") or (inherited if is_alike else None),
        experts=True,
        compiler_flags=stage.compiler_flags if is_alike else (),
        shares=_shares(given),
        hardware=hardware_in(given),
        devices_at=given.at("devices"),
        experts_at=stage.experts_at,
        memory_at=given.at("memory") or stage.memory_at,
    )


def _shares(given: Values) -> tuple[int, ...]:
    """In their lowest terms, so that `[2, 2]` is the same layout as none."""
    shares: tuple[int, ...] = given["shares"]
    _for_each_device(given, "shares")
    return tuple(share // math.gcd(*shares) for share in shares) if len(set(shares)) > 1 else ()


def _for_each_device(given: Values, key: str) -> int | tuple[int, ...] | None:
    value: int | tuple[int, ...] | None = given[key]
    if isinstance(value, tuple) and len(value) not in (0, count := len(given["devices"])):
        raise InputError(
            f"`{key}` has {len(value)} value{'s' * (len(value) > 1)} for {count} device{'s' * (count > 1)}",
            at=given.at(key),
            hint="give one for each device, in the order of `devices`",
        )
    return value
