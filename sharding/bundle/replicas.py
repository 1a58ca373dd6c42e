"""The copies of a bundle's layout. They differ only in their devices' ids, and share all files."""

from dataclasses import replace

from sharding.bundle.manifest import Manifest, Stage
from sharding.bundle.reading import Bundle
from sharding.bundle.repeats import with_devices


def _firsts(manifest: Manifest) -> range:
    """What each replica adds to the ids."""
    each = max(device.id for device in manifest.devices) + 1
    return range(0, each * manifest.replicas, each)


def groups_by_device(manifest: Manifest) -> dict[int, Stage]:
    """For the ids of all replicas, in order: the stage, or the expert devices, that each is one of."""
    own = [(device.id, group) for group in manifest.groups for device in group.devices]
    return {first + id: group for first in _firsts(manifest) for id, group in own}


def replicas_of(bundle: Bundle) -> list[Bundle]:
    def replica(first: int) -> Bundle:
        shifted = with_devices(bundle.manifest, lambda device: replace(device, id=device.id + first))
        return replace(bundle, manifest=replace(shifted, replicas=1))

    return list(map(replica, _firsts(bundle.manifest)))
