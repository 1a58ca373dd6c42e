"""Times an engine's tokens."""

import time
from typing import TYPE_CHECKING

from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.request import Request

if TYPE_CHECKING:
    from sharding.runtime.engine.replicas import Replicas


def token_times(engine: "Engine | Replicas") -> list[list[float]]:
    """Runs the added requests to their end. For each, it gives the seconds from now to each of its tokens."""
    began, times = time.perf_counter(), dict[Request, list[float]]()
    while engine.is_busy:
        for event in engine.step():
            if event.error:
                raise event.error
            times.setdefault(event.request, []).append(time.perf_counter() - began)
    return list(times.values())
