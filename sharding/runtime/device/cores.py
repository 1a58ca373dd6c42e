"""How many CPU cores this process may keep busy."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from sharding.files import key_of

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@cache
def usable_cores() -> int:
    """Physical cores, as far as the affinity mask and a container's quota allow."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = _CGROUP_QUOTA.read_text().split()
        counts.append(int(quota) // int(period))
    return max(1, min(counts))


def cores_named() -> str:
    """Equal for processes of one host that may use the same cores."""
    return key_of(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ""
