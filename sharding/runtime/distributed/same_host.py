"""Unix sockets between the processes of one host. A message over them needs no thread or polling."""

import os
import socket
import tempfile
from contextlib import ExitStack, suppress

import numpy as np

from sharding.runtime.device.collectives import Exchange
from sharding.runtime.distributed.world import World

_PATH = "S108"  # the longest that a socket's address may be
_NUMBER_BYTES = 4


def connect_neighbours(world: World, exchange: Exchange) -> dict[int, socket.socket]:
    """A socket to each process of this host that can be reached so. All processes call it at once.

    They connect in private folders, which are gone when this returns.
    """
    sockets, path = {}, b""
    with ExitStack() as stack:
        with suppress(OSError):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardc-"))
            listener.bind(os.path.join(folder, "socket"))
            listener.listen(world.size)
            path = os.fsencode(listener.getsockname())
        paths = exchange(np.array(path, _PATH), np.stack)
        for peer in (it for it in world.neighbours if it < world.process):
            if paths[peer] and (connection := _call(bytes(paths[peer]), world.process)):
                sockets[peer] = connection
        called = exchange(np.isin(range(world.size), list(sockets)), np.stack)
        for _ in range(called[:, world.process].sum()):
            connection, _ = listener.accept()
            sockets[int.from_bytes(connection.recv(_NUMBER_BYTES, socket.MSG_WAITALL))] = connection
    return sockets


def _call(path: bytes, own: int) -> socket.socket | None:
    """None if the peer's folder is out of sight, as from another container."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(own.to_bytes(_NUMBER_BYTES))
    except OSError:
        connection.close()
        return None
    return connection
