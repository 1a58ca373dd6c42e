"""The devices that IREE finds on this machine."""

from dataclasses import dataclass

from sharding.runtime.device.cores import own_topology, spelled
from sharding.runtime.device.hal import NoDriverError, list_devices
from sharding.targets import DRIVERS, host_features


@dataclass(frozen=True)
class FoundDevice:
    kind: str  # of the targets that it runs
    uri: str
    description: str


@dataclass(frozen=True)
class FoundNode:
    node: int
    cores: int  # physical ones
    cpus: str


def find_devices() -> list[FoundDevice]:
    found = [FoundDevice("cpu", DRIVERS["cpu"], " ".join(sorted(host_features())))]
    for kind, driver in DRIVERS.items():
        if kind != "cpu":
            names = _device_names(driver)
            found += [FoundDevice(kind, f"{driver}://{index}", name) for index, name in enumerate(names)]
    return found


def find_nodes() -> list[FoundNode]:
    """The NUMA nodes of which this process may use cores."""
    return [
        FoundNode(node, len(cores), spelled([cpu for it in cores for cpu in it.cpus]))
        for node, cores in own_topology().nodes.items()
    ]


def _device_names(driver: str) -> list[str]:
    try:
        return [device["name"] for device in list_devices(driver)]
    except (NoDriverError, RuntimeError, ValueError):  # also where this build of IREE lacks the driver
        return []
