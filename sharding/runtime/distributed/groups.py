"""Arrays and messages between processes, over any transport. Nothing received is unpickled."""

import json
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np

from sharding.runtime.device.collectives import Merge, add_up
from sharding.runtime.device.loaded import Values
from sharding.runtime.device.native_calls import NativeCalls
from sharding.runtime.distributed.same_host import connect_neighbours
from sharding.runtime.distributed.transport import Disconnected, Transport
from sharding.theta.layout import Array

_SIZES_BYTES = 16  # before a message: the length of its head, and its whole length


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any] = field(default_factory=dict)
    values: Values = field(default_factory=dict)


@contextmanager
def _over_a_socket() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise Disconnected(str(error).rpartition("] ")[2]) from None


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Group:
    """Connections among some processes. Every process must make every group, in the same order."""

    def __init__(self, transport: Transport, members: Sequence[int] = (), *, is_urgent: bool = True) -> None:
        self._own = transport.world.process
        self._channel = transport.connect(list(members or range(transport.world.size)), is_urgent=is_urgent)
        self._to_self: SimpleQueue[Message] = SimpleQueue()
        self._sockets: dict[int, socket.socket] = {}

    @classmethod
    def for_steps(cls, transport: Transport) -> "Group":
        """Of all processes. Within a host its messages take sockets, which wake a process sooner."""
        group = cls(transport)
        with _over_a_socket():
            group._sockets = connect_neighbours(transport.world, group.exchange)
        return group

    def exchange(self, array: Array, merge: Merge) -> Array:
        """What `merge` makes of every member's array, in the order of the members."""
        return merge(
            [it.view(array.dtype).reshape(array.shape) for it in self._channel.all_gather(_bytes(array))]
        )

    def barrier(self) -> None:
        self._channel.barrier()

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
        if peer in self._sockets:
            with _over_a_socket():
                self._sockets[peer].sendall(whole.data)
            return
        for piece in np.split(whole, [_SIZES_BYTES]):
            self._channel.send(peer, piece)

    def receive(self, peer: int) -> Message:
        if peer == self._own:
            return self._to_self.get()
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
            self._channel.receive(peer, data)
            return data
        with _over_a_socket():
            while done < size:
                if not (count := self._sockets[peer].recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("it closed its socket")
                done += count
        return data


class StageGroup(Group):
    """A stage's ranks. Across hosts, each host adds up its own, and only its first rank uses the network."""

    def __init__(self, transport: Transport, members: Sequence[int], hosts: Sequence[int]) -> None:
        """`hosts` has one for each process of the world."""
        super().__init__(transport, members)
        by_host: dict[int, list[int]] = {}
        for member in members:
            by_host.setdefault(hosts[member], []).append(member)
        self._transport, self.spans_hosts = transport, len(by_host) > 1
        self._host = self._firsts = None
        for own in (it for it in by_host.values() if len(it) > 1 and self.spans_hosts):
            channel = transport.connect(own)
            self._host = channel if self._own in own else self._host
        firsts = [own[0] for own in by_host.values()]
        if self.spans_hosts:
            channel = self._channel if len(firsts) == len(members) else transport.connect(firsts)
            self._firsts = channel if self._own in firsts else None

    def exchange(self, array: Array, merge: Merge) -> Array:
        if merge is not add_up or not self.spans_hosts:
            return super().exchange(array, merge)
        total = array.flatten()
        if self._host:
            self._host.reduce_to_first(total)
        if self._firsts:
            self._firsts.all_reduce(total)
        if self._host:
            self._host.broadcast_from_first(total)
        return total.reshape(array.shape)

    def native_calls(self) -> NativeCalls | None:
        """The same, for a module to make by itself."""
        return (
            self._transport.native_calls(self._channel, self._host, self._firsts)
            if self.spans_hosts
            else None
        )
