"""From a plan to a bundle."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from sharding.bundle import manifest
from sharding.bundle.folder import check_destination, write_manifest, writing
from sharding.bundle.weights import describe_weights, local_files
from sharding.compiler.stages import BuiltStage, Options, build_stages
from sharding.compiler.target import Machine, resolve_target
from sharding.models.paging import PAGE_SIZE
from sharding.models.settings import read_settings
from sharding.plan import check_budget
from sharding.plan.matching import generalise
from sharding.plan.types import Stage
from sharding.prepare import Prepared
from sharding.theta.checkpoint import HUB_PREFIX


@dataclass(frozen=True)
class Exported:
    compiled: int
    collectives: tuple[dict[str, int], ...]  # by stage: how often one call runs each
    warnings: tuple[str, ...]
    for_this_cpu: bool  # some module uses whatever the exporting machine's CPU has


def export(
    prepared: Prepared, destination: Path, options: Options, report: Callable[[str], None]
) -> Exported:
    plan, factory = prepared.plan, prepared.plan.config.model
    check_budget(plan)
    inputs = [*local_files(prepared.theta), plan.config.path]
    inputs += [factory.source] if factory and isinstance(factory.source, Path) else []
    check_destination(destination, inputs)
    machines = [resolve_target(stage.target, stage.compiler_flags) for stage in plan.stages]
    built, compiled = build_stages(prepared, machines, options, report)
    with writing(destination, inputs) as folder:
        stages = tuple(map(_write_stage, plan.stages, machines, built, [folder] * len(built)))
        described = manifest.Manifest(
            version=manifest.VERSION,
            shardc=metadata.version("shardc"),
            iree=metadata.version("iree-base-compiler"),
            model=_model(prepared, built, destination),
            limits=dict(plan.limits),
            weights=describe_weights(prepared.theta, plan.outline, _weights_location(prepared, destination)),
            stages=stages,
        )
        write_manifest(folder, described)
    collectives = tuple(stage.record.collectives for stage in built)
    warnings = tuple(dict.fromkeys(_gather_warnings(plan.stages, built)))
    return Exported(compiled, collectives, warnings, any(machine.from_host for machine in machines))


def _write_stage(stage: Stage, machine: Machine, built: BuiltStage, folder: Path) -> manifest.Stage:
    record, devices = built.record, []
    for device, rank, described in zip(stage.devices, built.ranks, record.ranks, strict=True):
        module, path = rank.module.result(), folder / f"device{device.id}.vmfb"
        path.write_bytes(module)
        if rank.mlir:
            path.with_suffix(".mlir").write_bytes(rank.mlir)
        file = manifest.File(path.name, hashlib.sha256(module).hexdigest())
        devices.append(manifest.Device(device.id, file, rank.parameters, described.caches))
    layers, imports = (
        (stage.layers[0], stage.layers[-1]),
        tuple(f"comm.{name}" for name in record.collectives),
    )
    return manifest.Stage(layers, machine.record, record.arguments, record.results, imports, tuple(devices))


def _model(prepared: Prepared, built: Sequence[BuiltStage], destination: Path) -> manifest.Model:
    config, family, last = prepared.plan.config, prepared.plan.outline.family, built[-1].record
    if factory := config.model:
        source = (
            factory.source
            if isinstance(factory.source, str)
            else _seen_from(destination, factory.source, factory.absolute)
        )
        own = manifest.Factory(source, factory.function, factory.layers)
        settings = dict(prepared.theta.config)
        return manifest.Model(
            family, "forward", config.dtype, settings, last.model_inputs, last.results, factory=own
        )
    known = read_settings(prepared.theta.config)
    described = (config.dtype, known.as_json(), last.model_inputs, last.results)
    if known.kind == "decoder":
        return manifest.Model(family, "decoder", *described, PAGE_SIZE, known.refill_at)
    return manifest.Model(family, "forward", *described)


def _weights_location(prepared: Prepared, destination: Path) -> str:
    config, location = prepared.plan.config, prepared.theta.checkpoint.location
    if location.startswith(HUB_PREFIX):
        return location
    return _seen_from(
        destination, Path(config.weights_location), os.path.isabs(os.path.expanduser(config.weights))
    )


def _seen_from(destination: Path, path: Path, absolute: bool) -> str:
    if absolute:
        return str(path)
    # A link at the end stays one: where it leads may differ on the next machine.
    real = (
        os.path.realpath(path)
        if path.name == ".."
        else os.path.join(os.path.realpath(path.parent), path.name)
    )
    return Path(os.path.relpath(real, os.path.realpath(destination))).as_posix()


def _gather_warnings(stages: Sequence[Stage], built: Sequence[BuiltStage]) -> Iterator[str]:
    for stage, stage_built in zip(stages, built, strict=True):
        for name, function in stage_built.record.gathers:
            key = stage.weights[name].weight.keys[0] if name in stage.weights else name
            where = f" in `{function}`" if function else ""
            yield f"the split of `{generalise(key)}` makes the ranks gather{where}, which is right but slow"
