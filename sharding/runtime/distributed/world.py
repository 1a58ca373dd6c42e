"""This process's place among those that a launcher started."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from sharding.bundle.manifest import Manifest
from sharding.bundle.replicas import groups_by_device
from sharding.errors import InputError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_SRUNS = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", *_VARIABLES[3:])
# The process's number and the size, as set by MPICH or srun's PMI2, by Open MPI, and by srun's PMIx.
_MPIS = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)
_MPIEXECS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_RANK")
TORCHRUN, MPI = "torchrun", "MPI"
LEADER = 0  # the process that reads the request, prints and writes


@dataclass(frozen=True)
class World:
    process: int  # torchrun's RANK; in shardc a rank is a place within a stage
    size: int
    neighbours: Sequence[int]  # the processes on this host, in order; MPI tells them once it is joined
    launcher: str = TORCHRUN

    def device_ids(self, manifest: Manifest) -> list[int]:
        """The device of each process."""
        ids = sorted(groups_by_device(manifest))
        if len(ids) != self.size:
            way = f"make torchrun's --nproc-per-node add up to {len(ids)} over the hosts"
            raise InputError(
                f"the world size is {self.size}, but the bundle has {len(ids)} devices, one for each process",
                hint=f"start it with `-n {len(ids)}`" if self.launcher == MPI else way,
            )
        return ids


def current_world() -> World | None:
    """None unless a launcher, or something that sets its variables, started this process."""
    names = next((it for it in (_VARIABLES, _SRUNS) if all(map(os.environ.get, it))), None)
    if names is None:
        return _mpi_world()
    process, size, local = map(_number, names[:3])
    if not local <= process < size:
        raise InputError(f"RANK {process} does not fit LOCAL_RANK {local} and WORLD_SIZE {size}")
    local_size = _number("LOCAL_WORLD_SIZE") if os.environ.get("LOCAL_WORLD_SIZE") else 0
    first = process - local
    return World(process, size, range(first, min(size, max(first + local_size, process + 1))))


def _mpi_world() -> World | None:
    """A single task, such as a shell under srun, runs every device itself."""
    names = next((it for it in _MPIS if all(map(os.environ.get, it))), None)
    process, size = map(_number, names) if names else (0, 1)
    # Many clusters' srun offers MPI to every job, so there it takes the extra `mpi` to ask for it.
    is_srun = "SLURM_PROCID" in os.environ and not any(map(os.environ.get, _MPIEXECS))
    return (
        World(process, size, (process,), MPI) if size > 1 and (not is_srun or find_spec("mpi4py")) else None
    )


def _number(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise InputError(f"the environment's {name} is `{os.environ[name]}`, which is not a number")
    return int(os.environ[name])
