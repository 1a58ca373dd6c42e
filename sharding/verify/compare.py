"""A bundle against the unsharded model or a record of it: a stage at a time, or over a launcher's hosts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sharding.bundle import Bundle
from sharding.bundle.manifest import Manifest
from sharding.bundle.progress import observe
from sharding.bundle.reference import carried_reference, other_weights
from sharding.bundle.weights import weights_identity
from sharding.errors import CheckError, InputError, ShardcError
from sharding.frontends.fit import open_weights
from sharding.ir.functions import HEAD, STEP, TRUNK
from sharding.runtime.device.assignment import DeviceMap, bind_device, parse_device_map
from sharding.runtime.device.loaded import Values
from sharding.runtime.device.threaded_stage import load_stage
from sharding.runtime.distributed.every_stage import ASKING, name_in_stage
from sharding.runtime.distributed.world import current_world
from sharding.runtime.hosting import Host, Setup, host_job
from sharding.runtime.tensor_files import read_inputs
from sharding.theta import Theta
from sharding.verify.expectation import Call, Cost, Expectation
from sharding.verify.recording import check_record_path, read_record, write_record

MODELS = ("torch", "transformers")


@dataclass(frozen=True)
class Asked:
    reference: str | None = None  # one of `MODELS`, or a file
    inputs: Path | None = None
    record: Path | None = None
    allow_code: bool = False


@dataclass(frozen=True)
class Check:
    stage: int
    layers: tuple[int, int]
    function: str
    result: str
    error: float
    ok: bool


@dataclass(frozen=True)
class Verdict:
    """It has no checks if the reference was only recorded."""

    reference: str
    tolerance: float
    diverged: int | None  # the first stage with an error past the tolerance
    checks: tuple[Check, ...]
    quantization: Cost | None = None
    recorded: bool = False  # the reference's results came from a file

    def require(self) -> None:
        if failed := next((check for check in self.checks if not check.ok), None):
            raise CheckError(
                f"stage {failed.stage} (layers {failed.layers[0]}-{failed.layers[1]}) is the first to "
                f"diverge: `{failed.result}` of {failed.function} is off by {failed.error:.1e}, "
                f"past {self.tolerance:g}",
                hint="do not use this bundle; a `dtype` of float32 tells rounding from a fault",
            )


def verify_bundle(setup: Setup, asked: Asked) -> Verdict | None:
    """None in a launcher's followers."""
    bundle, recorded = setup.bundle, _recorded_file(setup, asked)
    if asked.record:
        check_record_path(asked.record)
    if current_world():
        # A packed bundle runs on its own archives, whatever the reference is given.
        own = replace(setup, bundle=replace(bundle, adapter=None), weights=None) if bundle.packed else setup
        return host_job(replace(own, speculate="off"), lambda host: _over_hosts(host, setup, asked, recorded))
    device_map = parse_device_map(setup.devices, bundle.manifest)
    obstacle = _obstacle(bundle, device_map)  # the reference is slow, so first whatever would stop the bundle
    if obstacle and (setup.devices or not asked.record):
        raise obstacle
    with setup.progress() as report:
        theta = None if recorded and bundle.packed else _opened(setup, report)
        expectation = _expectation(setup, asked, recorded, theta, report)
        if obstacle:
            setup.warn(f"the reference is recorded, but the bundle is not verified: {obstacle.message}")
            return Verdict(expectation.reference, expectation.tolerance, None, (), expectation.cost)
        theta = None if bundle.packed else theta
        _note_other_weights(setup, expectation, theta)
        results = _stage_by_stage(bundle, theta, device_map, expectation, report)
        return _judged(bundle, expectation, results, bool(recorded))


def _recorded_file(setup: Setup, asked: Asked) -> Callable[[], Path] | None:
    """The one that is named, or else the bundle's own, unless an option calls for the model itself."""
    bundle, name = setup.bundle, asked.reference
    for_the_model: dict[str, object] = {"--inputs": asked.inputs, "--record": asked.record}
    if bundle.packed:
        for_the_model |= {"--weights": setup.weights, "--adapter": bundle.adapter}
    given = [option for option, value in for_the_model.items() if value is not None]
    if name is None or name in MODELS:
        carried = carried_reference(bundle)
        return (lambda: bundle.checked(carried)) if carried and not name and not given else None
    if not Path(name).is_file():
        hint = "`shardc verify DIR --record FILE` writes such a file"
        raise InputError(f"--reference `{name}` is neither {' nor '.join(MODELS)} nor a file", hint=hint)
    if given:
        raise InputError(f"{given[0]} does not go with a recorded reference")
    return lambda: Path(name)


def _obstacle(bundle: Bundle, device_map: DeviceMap) -> ShardcError | None:
    """Why this host cannot run the bundle. A fault of the bundle itself is raised."""
    for device in bundle.manifest.devices:
        try:
            bind_device(bundle.manifest, device.id, device_map)
        except ShardcError as error:
            return error
        if bundle.packed:
            bundle.archive_of(device)
        bundle.checked(device.module)
    return None


def _opened(setup: Setup, report: Callable[[str], None]) -> Theta:
    theta = open_weights(setup.bundle, setup.weights)
    for message in theta.checkpoint.warnings:
        setup.warn(message)
    observe(theta, (), report, setup.warn)
    return theta


def _expectation(
    setup: Setup,
    asked: Asked,
    recorded: Callable[[], Path] | None,
    theta: Theta | None,
    report: Callable[[str], None],
) -> Expectation:
    if recorded:
        return read_record(recorded(), setup.bundle)
    given = read_inputs(asked.inputs) if asked.inputs else None
    theta = _opened(setup, report) if theta is None else theta
    from sharding.verify.unsharded import run_unsharded  # it needs torch

    expectation = run_unsharded(
        setup.bundle, theta, asked.reference or MODELS[0], asked.allow_code, given, report
    )
    if asked.record:
        write_record(asked.record, setup.bundle, expectation)
    return expectation


def _note_other_weights(setup: Setup, expectation: Expectation, theta: Theta | None) -> None:
    if note := other_weights(expectation.weights, weights_identity(setup.bundle, theta)):
        setup.warn(note)


def _stage_by_stage(
    bundle: Bundle,
    theta: Theta | None,
    device_map: DeviceMap,
    expectation: Expectation,
    report: Callable[[str], None],
) -> Iterator[Sequence[Values]]:
    """Each stage's results for every call. Only one stage is loaded at a time."""
    handed: Sequence[Values] = [{} for _ in expectation.calls]
    calls, stages = _as_run(bundle.manifest, expectation.calls), len(bundle.manifest.stages)
    for index in range(stages):
        report(f"running stage {index}{' on its packed weights' if bundle.packed else ''}")
        with load_stage(bundle, index, theta, device_map, expectation.pools) as loaded:
            handed = [
                loaded.call(it.function, {**it.inputs, **before})
                for it, before in zip(calls, handed, strict=True)
            ]
        if index + 1 == stages and bundle.manifest.shares_head:
            with load_stage(bundle, 0, theta, device_map, expectation.pools) as first:
                handed = [
                    first.call(HEAD, {**it.inputs, **own}) if it.function == TRUNK else own
                    for it, own in zip(calls, handed, strict=True)
                ]
        yield handed


def _as_run(manifest: Manifest, calls: Sequence[Call]) -> list[Call]:
    """Where the first stage shares the head, it gets that of every second step, as from the engine."""
    heads = [at for at, it in enumerate(calls) if it.function == STEP and it.inputs["wanted"].size]
    shared = heads[1::2] if manifest.shares_head else []
    return [replace(it, function=TRUNK) if at in shared else it for at, it in enumerate(calls)]


def _over_hosts(host: Host, setup: Setup, asked: Asked, recorded: Callable[[], Path] | None) -> Verdict:
    with setup.progress() as report:
        expectation = _expectation(setup, asked, recorded, None, report)
    _note_other_weights(setup, expectation, host.files.theta)
    with host.launch(expectation.pools, keeps_state=True) as pipeline:
        calls = _as_run(host.manifest, expectation.calls)
        answers = [pipeline.submit(it.function, {**it.inputs, **ASKING}).result() for it in calls]

    def of_stage(index: int, function: str, answer: Values) -> Values:
        signature = host.manifest.stages[index].signature(function)
        return (
            {it.name: answer[name_in_stage(index, it.name)] for it in signature.results} if signature else {}
        )

    results = (
        [
            of_stage(index, call.function, answer)
            for call, answer in zip(expectation.calls, answers, strict=True)
        ]
        for index in range(len(host.manifest.stages))
    )
    return _judged(setup.bundle, expectation, results, bool(recorded))


def _judged(
    bundle: Bundle, expectation: Expectation, results: Iterable[Sequence[Values]], recorded: bool
) -> Verdict:
    checks, tolerance = [], expectation.tolerance
    for index, (stage, handed) in enumerate(zip(bundle.manifest.stages, results, strict=True)):
        errors: dict[tuple[str, str], float] = {}
        for call, got in zip(expectation.calls, handed, strict=True):
            for name, error in call.errors(got) if stage.signature(call.function) else ():
                errors[call.function, name] = max(error, errors.get((call.function, name), 0))
        checks += [
            Check(index, stage.layers, *what, error, error <= tolerance) for what, error in errors.items()
        ]
    diverged = next((check.stage for check in checks if not check.ok), None)
    return Verdict(expectation.reference, tolerance, diverged, tuple(checks), expectation.cost, recorded)
