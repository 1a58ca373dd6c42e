"""This process's place among those that torchrun started."""

import os
from dataclasses import dataclass

from sharding.bundle.manifest import Manifest
from sharding.errors import InputError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_SRUNS = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", *_VARIABLES[3:])
LEADER = 0  # the process that reads the request, prints and writes


@dataclass(frozen=True)
class World:
    process: int  # torchrun's RANK; in shardc a rank is a place within a stage
    size: int
    neighbours: range  # the processes on this host

    def device_ids(self, manifest: Manifest) -> list[int]:
        """The device of each process."""
        ids = sorted(device.id for device in manifest.devices)
        if len(ids) != self.size:
            raise InputError(
                f"the world size is {self.size}, but the bundle has {len(ids)} devices, one for each process",
                hint=f"make torchrun's --nproc-per-node add up to {len(ids)} over the hosts",
            )
        return ids


def current_world() -> World | None:
    """None unless torchrun or srun, or something that sets their variables, started this process."""
    names = next((it for it in (_VARIABLES, _SRUNS) if all(map(os.environ.get, it))), None)
    if names is None:
        return None
    process, size, local = map(_number, names[:3])
    if not local <= process < size:
        raise InputError(f"RANK {process} does not fit LOCAL_RANK {local} and WORLD_SIZE {size}")
    local_size = _number("LOCAL_WORLD_SIZE") if os.environ.get("LOCAL_WORLD_SIZE") else 0
    first = process - local
    return World(process, size, range(first, min(size, max(first + local_size, process + 1))))


def _number(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise InputError(f"the environment's {name} is `{os.environ[name]}`, which is not a number")
    return int(os.environ[name])
