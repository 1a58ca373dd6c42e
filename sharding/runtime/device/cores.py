"""The CPU cores that this process may keep busy, and how the ranks of a stage divide them."""

import os
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import psutil

from sharding.files import key_of

T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Core:
    """A physical core."""

    node: int  # of NUMA
    cpus: tuple[int, ...]  # those of its hyperthreads that the process may use


@dataclass(frozen=True)
class Share:
    """A rank's part of the machine. With no `cpus`, the system places its threads and its memory."""

    threads: int = 1  # 0 if there are more ranks than cores
    cpus: frozenset[int] = frozenset()
    near_cpus: frozenset[int] = frozenset()  # all of its nodes', which read its weights in
    nodes: frozenset[int] = frozenset()  # that hold its memory; none where the machine has only one


@dataclass(frozen=True)
class Topology:
    """What the affinity mask and a container's quota leave of the machine."""

    cores: tuple[Core, ...]  # node by node
    quota: int | None = None  # in cores
    has_nodes: bool = False  # the machine has several, even if the mask leaves only one

    @property
    def usable(self) -> int:
        return min(len(self.cores), self.quota or len(self.cores))

    @property
    def nodes(self) -> dict[int, list[Core]]:
        return {node: list(own) for node, own in groupby(self.cores, lambda it: it.node)}

    def share(self, rank: int, ranks: int) -> Share:
        """A node for each rank, or whole nodes, or equal parts of one. Else equal parts of all cores."""
        nodes, cores, place, parts = list(self.nodes.values()), list(self.cores), rank, ranks
        if len(nodes) % ranks == 0:
            cores, place, parts = [it for node in _part(nodes, rank, ranks) for it in node], 0, 1
        elif ranks % len(nodes) == 0 and min(map(len, nodes)) >= ranks // len(nodes):
            parts = ranks // len(nodes)
            cores, place = nodes[rank // parts], rank % parts
        own = _part(cores, place, parts)
        threads = min(len(own), (self.quota or len(self.cores) * ranks) // ranks)
        if not threads:
            return Share(0)
        numbers = frozenset(it.node for it in own)
        # Two threads on one core slow each other. Under a quota there is no need to keep them apart.
        cpus = (cpu for it in own for cpu in (it.cpus[:1] if threads == len(own) else it.cpus))
        near = (cpu for it in self.cores if it.node in numbers for cpu in it.cpus)
        return Share(threads, frozenset(cpus), frozenset(near), numbers if self.has_nodes else frozenset())


def _part(items: Sequence[T], place: int, parts: int) -> Sequence[T]:
    size = len(items) // parts
    return items[place * size : (place + 1) * size]


@cache
def own_topology() -> Topology:
    if not hasattr(os, "sched_getaffinity"):
        return Topology((Core(0, ()),) * (psutil.cpu_count(logical=False) or 1))
    return read_topology(Path("/"), os.sched_getaffinity(0))


def usable_cores() -> int:
    return own_topology().usable


def read_topology(root: Path, allowed: Collection[int]) -> Topology:
    """From Linux's files. Where a sandbox hides them, each CPU is a core of node 0."""
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(node.name.removeprefix("node"))
        for node in system.glob("node/node[0-9]*")
        for cpu in _listed(node / "cpulist")
    }

    def core_of(cpu: int) -> Core:
        siblings = _listed(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") or [cpu]
        return Core(node_of.get(cpu, 0), tuple(it for it in siblings if it in allowed))

    quota = min(_quotas(root), default=None)
    return Topology(tuple(sorted(set(map(core_of, allowed)))), quota, len(set(node_of.values())) > 1)


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""


def _listed(file: Path) -> list[int]:
    runs = (it.split("-") for it in _text(file).strip().split(",") if it)
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]


def spelled(cpus: Collection[int]) -> str:
    """As Linux lists them: `0-3,8`."""
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda it: it[1] - it[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, of the process's cgroup and of all above it, in both versions of cgroups."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / it for it in (own, *own.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_text(folder / it) for it in files).split()
            if len(numbers) == 2 and numbers[0].isdecimal():  # else there is no limit
                yield max(1, int(numbers[0]) // int(numbers[1]))


def cores_named() -> str:
    """Equal for processes that may use the same cores."""
    return key_of(socket.gethostname(), [it.cpus for it in own_topology().cores])
