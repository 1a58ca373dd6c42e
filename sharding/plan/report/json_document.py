"""A plan as JSON. Other programs read these fields, so they are only ever added to."""

from dataclasses import asdict
from typing import Any

from sharding.plan.estimates import estimate_speed
from sharding.plan.links import hosts_of
from sharding.plan.report.weight_groups import WeightGroup, spell_origin, spell_placement, spell_rule
from sharding.plan.types import Plan, Stage
from sharding.theta.placement import Split


def plan_document(plan: Plan) -> dict[str, Any]:
    hosts = hosts_of(plan)
    has_hosts = len(set(hosts.values())) > 1
    return {
        "family": plan.outline.family,
        "dtype": plan.config.dtype,
        "limits": dict(plan.limits),
        **({"step_limits": dict(plan.step_limits)} if plan.step_limits else {}),
        "parts": {name: list(layers) for name, layers in plan.outline.parts.items()},
        "stages": [_stage_document(stage) for stage in plan.stages],
        "replicas": plan.config.replicas,
        "devices": [
            {
                "id": device.id,
                "stage": device.stage,
                "rank": device.rank,
                **({"replica": device.replica} if plan.config.replicas > 1 else {}),
                **({"host": hosts[device.id]} if has_hosts else {}),
                "target": str(plan.group_of(device).target),
                "weight_bytes": device.weight_bytes,
                "cache_bytes": device.cache_bytes,
                "activation_bytes": device.activation_bytes,
                "snapshot_bytes": device.snapshot_bytes,
                "memory_bytes": device.memory,
            }
            for device in plan.all_devices
        ],
        "cache_tokens": plan.cache_tokens,
        **({"estimate": asdict(estimate)} if (estimate := estimate_speed(plan)) else {}),
        "unused": list(plan.outline.unused),
        "warnings": list(plan.warnings),
    }


def _stage_document(stage: Stage) -> dict[str, Any]:
    document: dict[str, Any] = {"layers": list(stage.layers), "devices": list(stage.spec.devices)}
    if stage.expert_devices:
        document["expert_devices"] = list(stage.expert_devices.spec.devices)
    return document


def weight_document(plan: Plan, stage: Stage, kind: WeightGroup) -> dict[str, Any]:
    placed, sharded = kind.example, kind.example.sharded
    return {
        "name": kind.pattern,
        "layers": list(kind.layers),
        "stage": stage.index,
        "placement": spell_placement(placed),
        "rule": spell_rule(placed) if placed.rule else None,
        "rule_at": spell_origin(placed, plan.config) or None,
        "shards": [
            {
                "device": device,
                "ranges": sharded.placement.ranges[rank] if isinstance(sharded.placement, Split) else None,
                "bytes": sharded.shard_nbytes(rank),
            }
            for rank, device in enumerate(sharded.devices)
        ],
    }
