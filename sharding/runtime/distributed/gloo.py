"""Arrays and messages between processes, over gloo or a host's own sockets. Nothing received is unpickled."""

import json
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from sharding.errors import ShardcError
from sharding.runtime.device.collectives import Merge
from sharding.runtime.device.loaded import Values
from sharding.runtime.distributed.same_host import connect_neighbours
from sharding.runtime.distributed.world import World
from sharding.theta.layout import Array

JOIN_SECONDS = 120
_SIZES_BYTES = 16  # before a message: the length of its head, and its whole length
# The watch decides when a peer is lost, so a wait for data may be as long as a server is idle.
_NO_TIMEOUT = timedelta(days=3650)


class Disconnected(ShardcError):
    """A peer went away. Its own failure, which the watch learns, is the one to report."""


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any] = field(default_factory=dict)
    values: Values = field(default_factory=dict)


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError) as error:
        raise Disconnected(f"lost the connection to another process: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].rpartition("] ")[2]


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@contextmanager
def joined(world: World) -> Iterator[None]:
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
    yield
    distributed.destroy_process_group()  # not after a failure, when it would wait for the lost


class Group:
    """Connections among some processes. Every process must make every group, in the same order."""

    def __init__(self, world: World, members: Sequence[int] | None = None) -> None:
        self._own = world.process
        self._members = list(range(world.size) if members is None else members)
        self._to_self: SimpleQueue[Message] = SimpleQueue()
        self._sockets: dict[int, socket.socket] = {}
        with _connected():
            self._group = distributed.new_group(sorted(self._members), timeout=_NO_TIMEOUT)

    @classmethod
    def for_steps(cls, world: World) -> "Group":
        """Of all processes. Within a host its messages go round gloo, which would slow every token down."""
        group = cls(world)
        with _connected():
            group._sockets = connect_neighbours(world, group.exchange)
        return group

    def exchange(self, array: Array, merge: Merge) -> Array:
        """What `merge` makes of every member's array, in the order of the members."""
        own = _bytes(array)
        gathered = np.empty((len(self._members), own.size), np.uint8)
        with _connected():
            distributed.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(own), self._group)
        parts = dict(zip(sorted(self._members), gathered, strict=True))
        return merge([parts[member].view(array.dtype).reshape(array.shape) for member in self._members])

    def barrier(self) -> None:
        with _connected():
            distributed.barrier(self._group)

    def send(self, peer: int, message: Message) -> None:
        """May wait until the peer receives."""
        if peer == self._own:
            self._to_self.put(message)
            return
        layout = [(name, array.dtype.name, array.shape) for name, array in message.values.items()]
        head = np.frombuffer(json.dumps([message.fields, layout]).encode(), np.uint8)
        parts = [head, *map(_bytes, message.values.values())]
        sizes = _bytes(np.array([head.size, sum(part.size for part in parts)], np.int64))
        whole = np.concatenate([sizes, *parts])
        with _connected():
            if peer in self._sockets:
                self._sockets[peer].sendall(whole.data)
                return
            for piece in np.split(whole, [_SIZES_BYTES]):
                distributed.send(torch.from_numpy(piece), peer, self._group)

    def receive(self, peer: int) -> Message:
        if peer == self._own:
            return self._to_self.get()
        with _connected():
            position, total = self._read(peer, _SIZES_BYTES).view(np.int64).tolist()
            body = self._read(peer, total)
        fields, layout = json.loads(body[:position].tobytes())
        values = {}
        for name, dtype, shape in layout:
            values[name] = np.frombuffer(body, dtype, math.prod(shape), position).reshape(shape)
            position += values[name].nbytes
        return Message(fields, values)

    def _read(self, peer: int, size: int) -> Array:
        data, done = np.empty(size, np.uint8), 0
        if peer not in self._sockets:
            distributed.recv(torch.from_numpy(data), peer, self._group)
            return data
        while done < size:
            if not (count := self._sockets[peer].recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
                raise ConnectionError("it closed its socket")
            done += count
        return data
