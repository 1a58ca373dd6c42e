"""Copies of a model behind the interface of one."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import astuple

from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.engine import POLL_SECONDS, Engine, Totals
from sharding.runtime.engine.pipeline import Stages
from sharding.runtime.engine.request import Event, Request

_SPARE_REQUESTS = 2  # a replica with a cached prefix may have so many more than the idlest, and a quarter


class Replicas:
    """Deals requests out among engines, and steps them all from one thread."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines

    @property
    def is_busy(self) -> bool:
        return any(engine.is_busy for engine in self.engines)

    @property
    def totals(self) -> Totals:
        return Totals(*map(sum, zip(*(astuple(engine.totals) for engine in self.engines), strict=True)))

    def add(self, request: Request) -> None:
        """To the one that has most of its prompt cached, unless that one is much busier than another."""
        least = min(engine.load for engine in self.engines)
        free = [it for it in self.engines if it.load == least or it.has_room]
        near = (it for it in free if it.load < least + least // 4 + _SPARE_REQUESTS)
        max(near, key=lambda it: (it.cached_tokens(request), -it.load, -it.totals.prompt_tokens)).add(request)

    def cancel(self, request: Request) -> None:
        for engine in self.engines:
            engine.cancel(request)

    def step(self) -> list[Event]:
        """Those of the engines whose steps end first. An idle one is not kept waiting for a new request."""
        awaited = {future: it for it in self.engines if it.is_busy and (future := it.begin_step())}
        are_all_stepping = all(engine.is_stepping for engine in self.engines)
        done, _ = wait(awaited, None if are_all_stepping else POLL_SECONDS, FIRST_COMPLETED)
        return [
            event for future in done if awaited[future].is_stepping for event in awaited[future].end_step()
        ]


def engines_of(engine: Engine | Replicas) -> Sequence[Engine]:
    return engine.engines if isinstance(engine, Replicas) else [engine]


class LeastBusy:
    """For calls that keep no state: each goes to the replica with the fewest under way."""

    def __init__(self, replicas: Sequence[Stages]) -> None:
        self._replicas = replicas
        self._under_way = [set[Future[Values]]() for _ in replicas]
        self.depth = sum(it.depth for it in replicas)

    def submit(self, function: str, inputs: Values) -> Future[Values]:
        replica, calls = min(zip(self._replicas, self._under_way, strict=True), key=lambda it: len(it[1]))
        calls.add(future := replica.submit(function, inputs))
        future.add_done_callback(calls.discard)
        return future
