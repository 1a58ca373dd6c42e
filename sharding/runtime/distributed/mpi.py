"""Processes that mpiexec or srun started, connected by their MPI."""

import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from sharding.errors import InputError, ShardcError
from sharding.ir.communicator import Given
from sharding.runtime.device.collectives import yield_core
from sharding.runtime.device.native_calls import Call, NativeCalls
from sharding.runtime.distributed.transport import Channel, Disconnected, Transport
from sharding.runtime.distributed.world import World
from sharding.theta.layout import Array

# MPI's own waits spin, which would keep an idle server's cores busy. These poll, and less often the longer
# they have waited.
_SPIN_SECONDS, _LONGEST_SLEEP, _PATIENT_SLEEP = 1e-3, 2e-3, 20e-3
_SLEEP_SHARE = 1 / 16
_LAST_WORDS_SECONDS = 1  # in which the other processes print their errors


def _library() -> Any:
    try:
        settings = import_module("mpi4py").rc
        settings.finalize = False  # after a failure that would wait for the lost
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"an MPI launcher started this process, but MPI cannot be loaded: {str(error).splitlines()[0]}",
            hint="install shardc's extra `mpi`, and an MPI library such as MPICH; or start it with torchrun",
        ) from None


@contextmanager
def joined(world: World) -> Iterator[Transport]:
    mpi = _library()
    if (size := mpi.COMM_WORLD.size) != world.size:
        raise InputError(
            f"the launcher started {world.size} processes, but MPI sees {size}",
            hint="use the mpiexec of the MPI library that mpi4py loads; MPI4PY_LIBMPI names another library",
        )
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        hint = "use a build of MPI with thread support, or start the processes with torchrun"
        raise ShardcError("this MPI library does not give MPI_THREAD_MULTIPLE", hint=hint)
    on_this_host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED).group
    yield _Mpi(replace(world, neighbours=on_this_host.Translate_ranks(None, mpi.COMM_WORLD.group)), mpi)
    mpi.Finalize()


@dataclass(frozen=True)
class _Mpi:
    world: World
    mpi: Any

    def connect(self, members: Sequence[int], *, is_urgent: bool = True) -> Channel:
        everyone = self.mpi.COMM_WORLD
        return _MpiChannel(self.mpi, everyone.Create(everyone.group.Incl(members)), members, is_urgent)

    def leave(self, status: int) -> NoReturn:
        """A launcher kills all at the first exit, and reports that. Only an abort gives it the status."""
        if status:
            time.sleep(_LAST_WORDS_SECONDS)
            self.mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def native_calls(self, stage: Channel, host: Channel | None, firsts: Channel | None) -> NativeCalls:
        mpi, (given, taken, nbytes, floats) = self.mpi, Given
        library, sums = ctypes.CDLL(mpi.__file__), (floats, mpi.FLOAT.handle, mpi.SUM.handle)

        def call(name: str, channel: Channel, *arguments: int | Given) -> Call:
            assert isinstance(channel, _MpiChannel)
            address = ctypes.cast(getattr(library, f"MPI_{name}"), ctypes.c_void_p).value or 0
            return [address, *arguments, channel.communicator.handle]

        reducing = [call("Reduce", host, given, taken, *sums, 0)] if host else []
        if firsts:
            reducing.append(call("Allreduce", firsts, int(mpi.IN_PLACE) if host else given, taken, *sums))
        if host:
            reducing.append(call("Bcast", host, taken, floats, mpi.FLOAT.handle, 0))
        each = nbytes, mpi.BYTE.handle
        return NativeCalls(reducing, [call("Allgather", stage, given, *each, taken, *each)])


@dataclass(frozen=True)
class _MpiChannel:
    mpi: Any
    communicator: Any
    members: Sequence[int]
    is_urgent: bool

    def _do(self, operation: str, *arguments: object) -> None:
        try:
            request, began = getattr(self.communicator, operation)(*arguments), time.perf_counter()
            while not request.Test():
                if not self.is_urgent:
                    time.sleep(_PATIENT_SLEEP)
                elif (waited := time.perf_counter() - began) < _SPIN_SECONDS:
                    yield_core()
                else:
                    time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))
        except self.mpi.Exception as error:
            raise Disconnected(str(error).splitlines()[0]) from None

    def all_gather(self, own: Array) -> Sequence[Array]:
        self._do("Iallgather", own, gathered := np.empty((len(self.members), own.size), np.uint8))
        return list(gathered)

    def all_reduce(self, floats: Array) -> None:
        self._do("Iallreduce", self.mpi.IN_PLACE, floats)

    def reduce_to_first(self, floats: Array) -> None:
        self._do("Ireduce", floats if self.communicator.rank else self.mpi.IN_PLACE, floats)

    def broadcast_from_first(self, floats: Array) -> None:
        self._do("Ibcast", floats)

    def barrier(self) -> None:
        self._do("Ibarrier")

    def send(self, peer: int, data: Array) -> None:
        self._do("Isend", data, self.members.index(peer))

    def receive(self, peer: int, data: Array) -> None:
        self._do("Irecv", data, self.members.index(peer))
