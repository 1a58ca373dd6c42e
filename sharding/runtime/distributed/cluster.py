"""Running under a launcher: one device in each process, and the request in the leader."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sharding.bundle import Bundle
from sharding.bundle.encoding import encode
from sharding.bundle.manifest import Manifest
from sharding.bundle.repeats import with_devices
from sharding.bundle.weights import fingerprint
from sharding.errors import InputError
from sharding.frontends.fit import weights_unless_packed
from sharding.runtime.device.assignment import DeviceMap
from sharding.runtime.distributed.member import Member, compare_notes
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.distributed.transport import Transport
from sharding.runtime.distributed.watch import Watch
from sharding.runtime.distributed.world import LEADER, MPI, World
from sharding.runtime.engine.pipeline import Launch
from sharding.theta import Theta

T = TypeVar("T")


def run_in_world(
    world: World,
    bundle: Bundle,
    weights: str | None,
    device_map: DeviceMap,
    job: Callable[[Theta | None, Launch], T],
    stopping: Stopping | None = None,
) -> T | None:
    """The leader does `job` and gives its result. Every other process serves it, and gives None."""
    ids = world.device_ids(bundle.manifest)
    if world.launcher == MPI:
        from sharding.runtime.distributed.mpi import joined
    else:
        from sharding.runtime.distributed.gloo import joined  # it loads torch

    with joined(world) as transport:
        watch = Watch(transport, ids, stopping)

        def work() -> T | None:
            _check_same_bundle(transport, bundle)
            theta = weights_unless_packed(bundle, weights)
            _check_same_weights(transport, bundle, theta)
            member = Member(transport, bundle, theta, device_map, watch)
            if world.process == LEADER:
                return job(theta, member.lead)
            member.follow()
            return None

        return watch.supervise(work)


def _check_same_bundle(transport: Transport, bundle: Bundle) -> None:
    digests = compare_notes(transport, _digest(bundle.manifest))
    if odd := next((process for process, digest in enumerate(digests) if digest != digests[0]), None):
        raise InputError(
            f"{transport.world.launcher}'s ranks 0 and {odd} hold different bundles",
            hint="give every host a copy of one export, or its share from `shardc pack --devices`",
        )


def _check_same_weights(transport: Transport, bundle: Bundle, theta: Theta | None) -> None:
    weights = bundle.manifest.weights
    marks = compare_notes(
        transport, (weights.fingerprint or "") if theta is None else fingerprint(theta, weights)
    )
    first_of_kind: dict[str, int] = {}  # a commit cannot be compared with a sample
    for process, mark in enumerate(marks):
        first = first_of_kind.setdefault(mark.partition(":")[0], process)
        if mark != marks[first]:
            raise InputError(
                f"{transport.world.launcher}'s ranks {first} and {process} hold different weights",
                hint="run, or pack, every host's share from the same checkpoint",
            )


def _digest(manifest: Manifest) -> str:
    """Of what all shares of one export have in common."""
    common = replace(
        with_devices(manifest, lambda device: replace(device, archive=None)),
        model=replace(manifest.model, factory=None),
        weights=replace(manifest.weights, location=None, adapter=None, fingerprint=None),
        files=(),
    )
    return hashlib.sha256(encode(common)).hexdigest()
