"""Ends every process soon after one fails, dies or falls silent, and names that one.

Each process reports to the leader a few times a second, and the leader answers with the first failure.
"""

import atexit
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sharding.errors import ShardcError
from sharding.runtime.device.worker import Worker
from sharding.runtime.distributed.groups import Group, Message
from sharding.runtime.distributed.stopping import SIGNALS, Stopping
from sharding.runtime.distributed.transport import Disconnected, Transport
from sharding.runtime.distributed.world import LEADER

T = TypeVar("T")

SILENCE_SECONDS = 20
LOADING_SILENCE_SECONDS = 600  # IREE holds the interpreter's lock while it copies weights to a device
_BEAT_SECONDS = 0.2
_GRACE_SECONDS = 2  # for news of a failure to go round


class Watch:
    def __init__(self, transport: Transport, ids: Sequence[int], stopping: Stopping | None) -> None:
        self._transport, world = transport, transport.world
        self._own, self._ids, self._launcher = world.process, ids, world.launcher
        self._stopping, self._ends_itself = stopping or Stopping(), stopping is not None
        self._group = Group(transport, is_urgent=False)
        peers = range(1, world.size) if self._own == LEADER else [LEADER]
        self._heard = dict.fromkeys(peers, time.monotonic())  # of those still to be heard from
        self._patience = LOADING_SILENCE_SECONDS
        self._failures: list[dict[str, Any]] = []  # the first is the cause of the others
        self._work: list[Future[Any]] = []
        self._finished = threading.Event()
        self._signal: int | None = None

    def all_loaded(self) -> None:
        for peer in list(self._heard):
            self._heard[peer] = time.monotonic()
        self._patience = SILENCE_SECONDS
        self._stopping.has_work = self._ends_itself

    def supervise(self, work: Callable[[], T]) -> T:
        """Do `work` on a thread, since a wait inside the transport cannot be interrupted."""
        for number in SIGNALS:
            signal.signal(number, self._note_signal)
        links = [Worker("watch").submit(partial(self._link, peer)) for peer in list(self._heard)]
        result = self.alongside(work)
        while not (wait([result], _BEAT_SECONDS).done or self._own_error() or self._failures or self._signal):
            self._check_silence()
        failure = None if result.done() and not result.exception() else self._failure()
        self._finished.set()
        if failure:
            self._stopping.on_failure(failure)
        if wait(links, _GRACE_SECONDS).not_done or failure:
            _exit_abruptly(
                self._transport, failure.status if isinstance(failure, ShardcError) else 3 if failure else 0
            )
        if failure:
            raise failure
        return result.result()

    def alongside(self, work: Callable[[], T]) -> Future[T]:
        """Start `work` on a thread. Its failure is this process's."""
        future = Worker("work").submit(work)
        self._work.append(future)
        return future

    def _own_error(self) -> BaseException | None:
        return next(filter(None, (future.exception() for future in self._work if future.done())), None)

    def _note_signal(self, number: int, _: object) -> None:
        if not self._stopping.absorbs(number):
            self._signal = number

    def _check_silence(self) -> None:
        for peer, heard in list(self._heard.items()):
            if time.monotonic() - heard > self._patience:
                self._blame(peer, f"has been silent for {self._patience} s")

    def _failure(self) -> BaseException:
        own = self._own_error()
        if own is not None and not isinstance(own, Disconnected):
            self._blame(self._own, f"stopped: {own}", getattr(own, "status", ShardcError.status))
            return own
        # A lost connection or the launcher's signal is usually the effect of a failure elsewhere.
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._failures and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 4)
        if self._signal:
            self._blame(self._own, f"was stopped by {signal.Signals(self._signal).name}", 128 + self._signal)
        else:
            self._blame(self._own, f"stopped: {own}")
        error = ShardcError(self._failures[0]["message"])
        error.status = self._failures[0]["status"]
        return error

    def _blame(self, process: int, what: str, status: int = ShardcError.status) -> None:
        who = f"{self._launcher}'s rank {process} (device {self._ids[process]})"
        self._failures.append({"message": f"{who} {what}", "status": status})

    def _link(self, peer: int) -> None:
        """Trade news with one peer, until either has a failure or the one that is not the leader is done."""
        try:
            while True:
                if self._own == LEADER:
                    theirs, ours = self._hear(peer), self._tell(peer)
                else:
                    self._finished.wait(_BEAT_SECONDS)
                    ours, theirs = self._tell(peer), self._hear(peer)
                if ours["failures"] or theirs["failures"] or (ours if peer == LEADER else theirs)["finished"]:
                    return
        except Disconnected:
            self._blame(peer, "died")
        finally:
            del self._heard[peer]

    def _tell(self, peer: int) -> dict[str, Any]:
        news = {
            "finished": self._finished.is_set(),
            "failures": self._failures[:1],
            "signal": self._stopping.signal if self._stopping.has_work else None,
        }
        self._group.send(peer, Message(news))
        return news

    def _hear(self, peer: int) -> dict[str, Any]:
        news = self._group.receive(peer).fields
        self._heard[peer] = time.monotonic()
        self._failures.extend(news["failures"])
        self._stopping.signal = self._stopping.signal or news["signal"]
        return news


def _exit_abruptly(transport: Transport, status: int) -> None:
    """Skip Python's shutdown when it comes: threads left in the transport would abort or hang it."""

    def leave() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        transport.leave(status)

    atexit.register(leave)
