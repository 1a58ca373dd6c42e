"""`upgrade`: a bundle built again, for this IREE, from what it holds."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sharding.bundle import Bundle
from sharding.bundle.archive import archived_tensors
from sharding.bundle.folder import check_destination, write_manifest, writing
from sharding.bundle.manifest import Device, Parameter
from sharding.bundle.recorded import recorded_config, recorded_theta
from sharding.bundle.weights import local_files, table_of
from sharding.errors import InputError
from sharding.export import pack
from sharding.export.exporting import Exported, build, code_files
from sharding.export.modules import Options
from sharding.export.placements import recorded_placements
from sharding.export.prepare import Prepared
from sharding.frontends import front_end_named
from sharding.frontends.derivation import recorded_recipes
from sharding.frontends.fit import open_weights
from sharding.frontends.quantized_outline import quantized_outline
from sharding.plan.coverage import check_coverage
from sharding.plan.planner import Planner
from sharding.theta import Dense


def upgrade(
    bundle: Bundle,
    destination: Path,
    weights: str | None,
    allow_code: bool,
    options: Options,
    report: Callable[[str], None],
) -> Exported:
    """The placements are the bundle's own, whatever this release would make of its rules."""
    old, config = bundle.manifest, recorded_config(bundle)
    described = recorded_theta(bundle) if weights is None else None
    theta = open_weights(bundle, weights) if described is None else described
    protect = [bundle.folder, *local_files(theta), *code_files(config)]
    if old.weights.location and bundle.resolve(old.weights.location).exists():
        protect.append(bundle.resolve(old.weights.location))
    check_destination(destination, protect)

    front_end = front_end_named(old.model.front_end)(config, theta, allow_code)
    outline = quantized_outline(front_end.outline, theta, recorded_recipes(old.weights))
    pinned = [recorded_placements(stage, outline) for stage in old.stages]
    check_coverage(plan := Planner(config, outline).plan(config.stages, pinned))
    built = build(Prepared(plan, front_end), options, report)

    # The archives are kept, so `--weights` changes nothing that a packed bundle says of its checkpoint.
    paths = pack.relocated(bundle, None if weights is None or bundle.packed else theta, destination)
    manifest = replace(
        built.manifest,
        model=replace(built.manifest.model, factory=paths.model.factory),
        weights=replace(
            built.manifest.weights,
            location=paths.weights.location,
            fingerprint=old.weights.fingerprint,
            adapter=paths.weights.adapter,
            untied=old.weights.untied,
        ),
    )
    contents = {file.name: pack.copy_of(bundle.checked(file)) for file in old.files}
    for before, device in zip(old.devices, manifest.devices, strict=True):
        if before.archive:
            contents[pack.archive_name(device)] = pack.archive_of(_from_archive(bundle, before, device))
        if before.archive or not bundle.packed:
            contents[device.module.name] = pack.holding(built.files[device.module.name])
    with writing(destination, protect) as folder:
        pack.check_room(folder, destination, sum(content.size for content in contents.values()))
        files = {name: pack.write_content(folder / name, content) for name, content in contents.items()}
        write_manifest(folder, pack.with_archives(manifest, files))
    return built.summary


def _from_archive(bundle: Bundle, before: Device, after: Device) -> list[Dense]:
    """The new module's parameters: the old archive's shards, perhaps by another name, and new tables."""
    archived = archived_tensors(bundle, before)
    by_pieces = {frozenset(it.pieces): archived[it.name] for it in before.parameters if it.name in archived}

    def tensor(parameter: Parameter) -> Dense:
        if parameter.values is not None:
            return table_of(parameter)
        if (found := by_pieces.get(frozenset(parameter.pieces))) is None:
            raise InputError(
                f"the archive of device {before.id} lacks `{parameter.name}`, which the new module reads",
                hint="export the model again, and pack that",
            )
        return replace(found, name=parameter.name)

    return list(map(tensor, after.parameters))
