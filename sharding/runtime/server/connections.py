"""Limits on connections, which uvicorn lacks: their number, and how long a client may stall."""

import asyncio
import resource
import socket
from typing import Any

import h11
import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10
WRITE_SECONDS = 60
ACCEPTED_AT_ONCE = 16
SPARE_CONNECTIONS = 64  # that no admitted request gets, so /health and refusals always find one
_SPARE_FILES = 8 * ACCEPTED_AT_ONCE  # a connection takes a few turns of the loop to be seen, and to be closed
# At a time. Headers and the chunks of a body may be a few bytes each, and are parsed in Python.
_READ_BYTES, _PARSED_BYTES = 2**18, 2**11


def most_connections(wanted: int) -> int:
    """As many of them as this process may open, after raising its soft limit."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    free = files - psutil.Process().num_fds() - _SPARE_FILES
    return max(2 * SPARE_CONNECTIONS, min(wanted, free // 2))  # an upload takes a temporary file too


def set_options(listener: socket.socket) -> None:
    """Its connections inherit them."""
    # A peer that vanishes without a word is found within 60 s.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    # Otherwise the kernel takes megabytes for a client that is not reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**16)


class Connection(H11Protocol):
    """One client's connection. When there are too many, the one that has kept silent longest is dropped."""

    def __init__(self, most: int, unheard: dict["Connection", None], **arguments: Any) -> None:
        """All connections share `unheard`: those without a whole request, the longest silent first."""
        super().__init__(**arguments)
        self._most, self._unheard = most, unheard
        self._header_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte starts the timer
        self._update()
        if len(self.connections) > self._most:
            next(iter(self._unheard))._drop()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update()

    def send_400_response(self, msg: str) -> None:
        """The fault may be in a body, whose request is being answered or has been."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(WRITE_SECONDS, self._drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unheard.pop(self, None)
        _cancel(self._header_timer)
        _cancel(self._write_timer)

    def _update(self) -> None:
        self._unheard.pop(self, None)
        if self.transport.is_closing():
            return
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle or self.cycle.more_body:
            self._unheard[self] = None
        is_plain = self.conn.their_state is h11.SEND_BODY and b"transfer-encoding" not in dict(self.headers)
        self.transport.max_size = _READ_BYTES if is_plain else _PARSED_BYTES  # type: ignore[attr-defined]
        if not is_idle:
            _cancel(self._header_timer)
            self._header_timer = None
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _drop(self) -> None:
        self._unheard.pop(self, None)
        self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
