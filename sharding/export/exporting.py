"""From a plan to a bundle."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from sharding.bundle import manifest
from sharding.bundle.folder import check_destination, write_manifest, writing
from sharding.bundle.weights import describe_weights, local_files
from sharding.compiler.iree.flags import Machine, resolve_target
from sharding.compiler.record import StageRecord
from sharding.config.resolved import resolved_config
from sharding.config.types import Config, Factory
from sharding.errors import InputError
from sharding.export.modules import BuiltStage, Options, build_stages
from sharding.export.prepare import Prepared
from sharding.frontends.derivation import with_held
from sharding.ir.functions import ENCODE, FORWARD, PADDED, PREFILL
from sharding.ir.paging import PAGE_SIZE
from sharding.plan import check_budget
from sharding.plan.estimates import estimate_speed
from sharding.plan.matching import generalise
from sharding.plan.types import Stage
from sharding.theta.checkpoint import HUB_PREFIX

T = TypeVar("T")


@dataclass(frozen=True)
class Exported:
    compiled: int
    collectives: tuple[dict[str, int], ...]  # by stage: how often one call runs each
    warnings: tuple[str, ...]
    for_this_cpu: bool  # some module uses whatever the exporting machine's CPU has


@dataclass(frozen=True)
class Built:
    """A bundle that is not written yet. Its manifest names no paths."""

    manifest: manifest.Manifest
    files: dict[str, bytes]
    summary: Exported


def export(
    prepared: Prepared, destination: Path, options: Options, report: Callable[[str], None]
) -> Exported:
    config = prepared.plan.config
    check_budget(prepared.plan)
    inputs = [*local_files(prepared.theta), config.path, *config.files, *code_files(config)]
    check_destination(destination, inputs)
    built = build(prepared, options, report)
    described = replace(
        built.manifest,
        model=replace(
            built.manifest.model, factory=_factory(config.model, destination) if config.model else None
        ),
        weights=replace(
            built.manifest.weights,
            location=_weights_location(prepared, destination),
            adapter=_adapter_location(prepared, destination),
        ),
    )
    with writing(destination, inputs) as folder:
        for name, data in built.files.items():
            (folder / name).write_bytes(data)
        write_manifest(folder, described)
    return built.summary


def code_files(config: Config) -> list[Path]:
    return [config.model.source] if config.model and isinstance(config.model.source, Path) else []


def build(prepared: Prepared, options: Options, report: Callable[[str], None]) -> Built:
    plan, files = prepared.plan, dict[str, bytes]()
    machines = [_machine(plan.config, stage) for stage in plan.groups]
    built, compiled = build_stages(prepared, machines, options, report)
    records = [it.record for it, group in zip(built, plan.groups, strict=True) if not group.holds_experts]
    stages: list[manifest.Stage] = []
    for group in map(partial(_stage, files), plan.groups, machines, built):
        stages.append(replace(stages.pop(), experts=group) if group.routes else group)
    described = manifest.Manifest(
        version=manifest.VERSION,
        shardc=metadata.version("shardc"),
        iree=metadata.version("iree-base-compiler"),
        model=_model(prepared, records[-1]),
        limits=plan.all_limits,
        weights=with_held(describe_weights(prepared.theta, plan.outline, None), prepared.front_end.held()),
        stages=tuple(stages),
        config=resolved_config(plan.config, plan.config_limits, (it.spec for it in plan.stages)),
        estimate=estimate_speed(plan),
        replicas=plan.config.replicas,
    )
    collectives = tuple(record.collectives for record in records)
    warnings = tuple(
        dict.fromkeys([*(it.warning for it in machines if it.warning), *_gather_warnings(plan.groups, built)])
    )
    return Built(
        described, files, Exported(compiled, collectives, warnings, any(it.from_host for it in machines))
    )


def _machine(config: Config, stage: Stage) -> Machine:
    try:
        return resolve_target(stage.target, stage.compiler_flags, config.dtype)
    except InputError as error:
        for flag in stage.compiler_flags:  # the compiler does not say which
            try:
                resolve_target(stage.target, [flag])
            except InputError as own:
                own.at = config.flags_at.get(flag)
                raise own from None
        error.at = next(filter(None, map(config.flags_at.get, stage.compiler_flags)), None)
        raise


def _stage(files: dict[str, bytes], stage: Stage, machine: Machine, built: BuiltStage) -> manifest.Stage:
    """Its modules are added to `files`."""
    record, devices = built.record, []
    for device, rank, described in zip(stage.devices, built.ranks, record.ranks, strict=True):
        file = manifest.File(f"device{device.id}.vmfb", hashlib.sha256(rank.module.result()).hexdigest())
        files[file.name] = rank.module.result()
        if rank.mlir:
            files[f"device{device.id}.mlir"] = rank.mlir
        devices.append(manifest.Device(device.id, file, rank.parameters, described.caches))
    layers, imports = (
        (stage.layers[0], stage.layers[-1]),
        tuple(f"comm.{name}" for name in record.collectives),
    )
    signatures = record.signatures
    main = signatures.get(FORWARD) or signatures.get(PREFILL) or manifest.Signature((), ())
    return manifest.Stage(
        layers,
        machine.record,
        main.arguments,
        main.results,
        imports,
        tuple(devices),
        signatures.get(ENCODE),
        _further(signatures),
        routes=record.routes,
    )


def _further(functions: dict[str, T]) -> dict[str, T] | None:
    """Those for which the manifest has no fields of their own."""
    return {name: it for name, it in functions.items() if name not in (FORWARD, ENCODE, *PADDED)} or None


def _model(prepared: Prepared, last: StageRecord) -> manifest.Model:
    outline = prepared.plan.outline
    function = PREFILL if outline.kind == "decoder" else FORWARD
    return manifest.Model(
        family=outline.family,
        kind=outline.kind,
        dtype=prepared.plan.config.dtype,
        settings=dict(outline.settings),
        inputs=last.model_inputs[function],
        outputs=last.signatures[function].results,
        encoder=outline.encoder,
        encoder_inputs=last.model_inputs.get(ENCODE, ()),
        page_size=PAGE_SIZE if outline.kind == "decoder" else None,
        refill_at=outline.refill_at,
        minimums=dict(outline.minimums) or None,
        window=outline.kept_window or None,
        front_end=prepared.front_end.name,
        programs=_further(last.model_inputs),
    )


def _factory(factory: Factory, destination: Path) -> manifest.Factory:
    source = factory.source
    written = source if isinstance(source, str) else _seen_from(destination, source, factory.absolute)
    return manifest.Factory(
        written, factory.function, factory.layers, tuple((it.pattern, it.name) for it in factory.rename)
    )


def _weights_location(prepared: Prepared, destination: Path) -> str:
    config, location = prepared.plan.config, prepared.theta.checkpoint.location
    if location.startswith(HUB_PREFIX):
        return location
    return _seen_from(
        destination, Path(config.weights_location), os.path.isabs(os.path.expanduser(config.weights))
    )


def _adapter_location(prepared: Prepared, destination: Path) -> str | None:
    adapter, written = prepared.theta.adapter, prepared.plan.config.adapter
    if adapter is None or written is None or adapter.location.startswith(HUB_PREFIX):
        return adapter.location if adapter else None
    return _seen_from(destination, Path(adapter.location), os.path.isabs(os.path.expanduser(written)))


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
