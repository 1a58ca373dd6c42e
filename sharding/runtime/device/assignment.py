"""Which real device each of a bundle's devices runs on."""

import re
from collections.abc import Collection, Iterable, Mapping

from sharding.bundle.manifest import Manifest, Stage
from sharding.bundle.replicas import groups_by_device
from sharding.errors import InputError, ShardcError
from sharding.runtime.device.compatibility import check_cpu, check_iree
from sharding.runtime.device.cores import Share, own_topology
from sharding.runtime.device.hal import (
    CPU_DRIVERS,
    DeviceBinding,
    NoDriverError,
    count_devices,
    explained,
    list_devices,
)

DeviceMap = Mapping[int, str]  # a device's id, to an IREE URI such as cuda://1

_CHOICE = re.compile(r"\s*(?:(\d{1,9})\s*=\s*)?([a-z][a-z0-9-]*(?:://\S*)?)\s*")
_SEE_TARGETS = "`shardc targets` lists the devices found here"


def parse_device_map(choices: Iterable[str], manifest: Manifest) -> dict[int, str]:
    """From `ID=URI`, and from a bare `URI`, which stands for every other device that its driver can run."""
    stages = groups_by_device(manifest)
    named: dict[int, str] = {}
    others: dict[int, str] = {}
    for choice in choices:
        match = _CHOICE.fullmatch(choice)
        if not match:
            raise InputError(
                f"--device {choice} is not ID=URI", hint="write, for example, --device 0=cuda://1"
            )
        uri, chosen = match[2], named if match[1] else others
        if match[1] and int(match[1]) not in stages:
            known = ", ".join(map(str, stages))
            raise InputError(f"--device {choice}: the bundle has no such device", hint=f"it has {known}")
        meant = [int(match[1])] if match[1] else list(stages)
        fitting = [id for id in meant if uri.partition("://")[0] in _drivers(stages[id])]
        if not fitting:
            stage = stages[meant[0]]
            raise InputError(
                f"--device {choice}: device {meant[0]} is compiled for `{stage.target.name}`",
                hint=f"it runs on {' or '.join(_drivers(stage))}",
            )
        for id in fitting:
            if chosen.setdefault(id, uri) != uri:
                raise InputError(f"--device maps device {id} to both {chosen[id]} and {uri}")
    return others | named


def bind_all(manifest: Manifest, device_map: DeviceMap) -> dict[int, DeviceBinding]:
    """Of every replica's devices, for one process that runs them all."""
    return {id: bind_device(manifest, id, device_map) for id in groups_by_device(manifest)}


def bind_device(
    manifest: Manifest, id: int, device_map: DeviceMap, here: Collection[int] | None = None
) -> DeviceBinding:
    """Where a device runs, or the reason that this host cannot run it. `here` are the host's devices.

    The ranks of a stage, in all replicas, divide the cores by NUMA nodes, and every stage uses them all. GPUs
    are dealt out in order.
    """
    stages = {own: it for own, it in groups_by_device(manifest).items() if here is None or own in here}
    stage = stages[id]
    check_iree(manifest)
    check_cpu(id, stage.target)
    driver, _, path = device_map.get(id, "").partition("://")
    if stage.target.driver not in CPU_DRIVERS:
        alike = [other for other in stages if stages[other].target.driver == stage.target.driver]
        return _gpu_binding(id, stage, path, alike.index(id))
    ranks = [other for other in stages if stages[other] is stage]
    share = own_topology().share(ranks.index(id), len(ranks))
    if driver == "local-sync":  # every device has one thread, which the system places
        return DeviceBinding(driver, f"the thread of device {id}", share=Share(min(1, share.threads)))
    # With one core, a worker thread would only add a hand-over to every submission.
    return DeviceBinding(
        "local-task" if share.threads > 1 or driver else "local-sync", "all cores", share=share
    )


def _gpu_binding(id: int, stage: Stage, path: str, turn: int) -> DeviceBinding:
    driver = stage.target.driver
    lacking = f"device {id} is compiled for `{stage.target.name}`, but this machine has no {driver} device"
    hint = f"run it on a machine that has one, or export for another target; {_SEE_TARGETS}"
    try:
        with explained(lacking, hint):
            count = count_devices(driver)
    except NoDriverError as error:
        raise ShardcError(
            f"{lacking}: {error.message}", hint=f"{error.hint}; or export for another target"
        ) from None
    if not count:
        raise ShardcError(lacking, hint=hint)
    if path.isdecimal() and int(path) >= count:
        raise InputError(
            f"--device maps device {id} to {driver}://{path}, but the last is {driver}://{count - 1}",
            hint=_SEE_TARGETS,
        )
    if path and not path.isdecimal():  # by the index, two names of one card are seen to be one
        paths = [device["path"].lower() for device in list_devices(driver)]
        if path.lower() not in paths:
            raise InputError(
                f"--device maps device {id} to {driver}://{path}, which is not here", hint=_SEE_TARGETS
            )
        path = str(paths.index(path.lower()))
    path = str(int(path) if path else turn % count)
    return DeviceBinding(driver, f"{driver}://{path}", path)


def _drivers(stage: Stage) -> tuple[str, ...]:
    return CPU_DRIVERS if stage.target.driver in CPU_DRIVERS else (stage.target.driver,)
