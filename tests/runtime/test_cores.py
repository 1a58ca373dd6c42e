"""Placement against made-up machines, and Linux's own calls on this one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from sharding.runtime.device.cores import Share, own_topology, read_topology, spelled
from sharding.runtime.device.hal import DeviceBinding, Hardware
from sharding.runtime.device.pinning import memory_policy, pinned


def machine(root, nodes=2, each=4, files=()):
    """Linux numbers the second hyperthreads after all first ones."""
    total = nodes * each
    own = {"proc/self/cgroup": "0::/\n", **dict(files)}
    for node in range(nodes):
        first = node * each
        listed = f"{first}-{first + each - 1},{first + total}-{first + total + each - 1}\n"
        own[f"sys/devices/system/node/node{node}/cpulist"] = listed
    own[f"sys/devices/system/node/node{nodes}/cpulist"] = "\n"  # it has only memory
    for cpu in range(2 * total):
        own[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = (
            f"{cpu % total},{cpu % total + total}\n"
        )
    for name, text in own.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def dealt(topology, ranks):
    shares = (topology.share(rank, ranks) for rank in range(ranks))
    return [(it.threads, spelled(it.cpus), spelled(it.nodes)) for it in shares]


@pytest.mark.parametrize(
    ("nodes", "allowed", "wanted"),
    [
        (2, range(16), [(4, "0-3", "0"), (4, "4-7", "1")]),
        (2, range(16), [(8, "0-7", "0-1")]),
        (2, range(16), [(2, "0-1", "0"), (2, "2-3", "0"), (2, "4-5", "1"), (2, "6-7", "1")]),
        (2, range(16), [(2, "0-1", "0"), (2, "2-3", "0"), (2, "4-5", "1")]),
        (4, range(32), [(8, "0-7", "0-1"), (8, "8-15", "2-3")]),
        (1, range(8), [(2, "0-1", ""), (2, "2-3", "")]),
        (2, [1, 2, 3, 4], [(3, "1-3", "0"), (1, "4", "1")]),
        (2, [5, 13, 14], [(2, "5,14", "1")]),
        (2, [0, 8], [(0, "", ""), (0, "", "")]),
    ],
)
def test_ranks_get_physical_cores_by_node_within_the_mask(tmp_path, nodes, allowed, wanted):
    assert dealt(read_topology(machine(tmp_path, nodes), set(allowed)), len(wanted)) == wanted


@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/cpu.max": "450000 100000\n"},
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/cpu.max": "400000 100000\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        },
        {
            "proc/self/cgroup": "5:memory:/x\n3:cpu,cpuacct:/docker/x\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_a_quota_limits_the_threads_but_not_where_they_run(tmp_path, files):
    topology = read_topology(machine(tmp_path, files=files), set(range(16)))
    assert dealt(topology, 2) == [(2, "0-3,8-11", "0"), (2, "4-7,12-15", "1")]


def test_without_the_systems_files_each_cpu_is_a_core(tmp_path):
    assert dealt(read_topology(tmp_path, {0, 1, 2, 3}), 2) == [(2, "0-1", ""), (2, "2-3", "")]


def test_a_devices_workers_stay_on_its_cores_and_nodes():
    core, before = own_topology().cores[-1], os.sched_getaffinity(0)
    share = Share(3, frozenset(core.cpus[:1]), frozenset(core.cpus), frozenset([core.node]))
    known = {it.id for it in psutil.Process().threads()}
    hardware = Hardware(DeviceBinding("local-task", "", share=share))
    hardware.zeros([2**24], np.dtype("f4"))
    new = {it.id for it in psutil.Process().threads()} - known
    workers = [it for it in new if Path(f"/proc/{it}/comm").read_text().startswith("iree-worker")]
    assert len(workers) == 3
    assert all(os.sched_getaffinity(it) == share.cpus for it in workers)
    if memory_policy() is not None:  # a container may forbid it
        assert all(f"interleave:{core.node}" in Path(f"/proc/{it}/numa_maps").read_text() for it in workers)
    with hardware.current():
        assert os.sched_getaffinity(0) == share.cpus
    assert os.sched_getaffinity(0) == before
    assert not memory_policy()


def test_a_memory_policy_that_the_user_has_set_wins():
    program = """
from sharding.runtime.device import cores, pinning
core = cores.own_topology().cores[0]
pinning._set_memory_policy(2, [core.node])
before = pinning.memory_policy()
with pinning.pinned(core.cpus, [core.node]):
    print(pinning.memory_policy() == before)
print(pinning.memory_policy() == before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "True"]


def test_cores_that_are_gone_leave_the_thread_where_it_is():
    before = os.sched_getaffinity(0)
    with pinned([1000], []):
        assert os.sched_getaffinity(0) == before
