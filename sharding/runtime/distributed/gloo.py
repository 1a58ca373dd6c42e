"""Processes that torchrun started, connected by torch's gloo."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as distributed

from sharding.errors import ShardcError
from sharding.runtime.distributed.transport import Channel, Disconnected, Transport
from sharding.runtime.distributed.world import World
from sharding.theta.layout import Array

JOIN_SECONDS = 120
# The watch decides when a peer is lost, so a wait for data may be as long as a server is idle.
_NO_TIMEOUT = timedelta(days=3650)


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Disconnected(_reason(error)) from None


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].rpartition("] ")[2]


@contextmanager
def joined(world: World) -> Iterator[Transport]:
    torch.set_num_threads(1)
    try:
        distributed.init_process_group(
            "gloo", timeout=timedelta(seconds=JOIN_SECONDS), rank=world.process, world_size=world.size
        )
    except (RuntimeError, ValueError) as error:
        raise ShardcError(
            f"process {world.process} could not join the other {world.size - 1}: {_reason(error)}",
            hint=f"all must start within {JOIN_SECONDS} s; GLOO_SOCKET_IFNAME picks the network interface",
        ) from None
    yield _Gloo(world)
    distributed.destroy_process_group()  # not after a failure, when it would wait for the lost


@dataclass(frozen=True)
class _Gloo:
    world: World

    def connect(self, members: Sequence[int], *, is_urgent: bool = True) -> Channel:
        return _GlooChannel(members)

    def leave(self, status: int) -> NoReturn:
        os._exit(status)

    def native_calls(self, stage: Channel, host: Channel | None, firsts: Channel | None) -> None:
        return None


class _GlooChannel:
    @_connected()
    def __init__(self, members: Sequence[int]) -> None:
        self._members = members
        self._group = distributed.new_group(sorted(members), timeout=_NO_TIMEOUT)

    @_connected()
    def all_gather(self, own: Array) -> Sequence[Array]:
        gathered = np.empty((len(self._members), own.size), np.uint8)
        distributed.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(own), self._group)
        parts = dict(zip(sorted(self._members), gathered, strict=True))
        return [parts[member] for member in self._members]

    @_connected()
    def all_reduce(self, floats: Array) -> None:
        distributed.all_reduce(torch.from_numpy(floats), group=self._group)

    @_connected()
    def reduce_to_first(self, floats: Array) -> None:
        distributed.reduce(torch.from_numpy(floats), self._members[0], group=self._group)

    @_connected()
    def broadcast_from_first(self, floats: Array) -> None:
        distributed.broadcast(torch.from_numpy(floats), self._members[0], self._group)

    @_connected()
    def barrier(self) -> None:
        distributed.barrier(self._group)

    @_connected()
    def send(self, peer: int, data: Array) -> None:
        distributed.send(torch.from_numpy(data), peer, self._group)

    @_connected()
    def receive(self, peer: int, data: Array) -> None:
        distributed.recv(torch.from_numpy(data), peer, self._group)
