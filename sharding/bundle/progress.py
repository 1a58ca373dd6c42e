"""Telling the user how far the derivation of a bundle's weights has come."""

import math
import threading
import time
from collections.abc import Callable, Iterable

import numpy as np

from sharding.bundle.manifest import Device
from sharding.bundle.repeats import unfold_experts
from sharding.config.memory import format_bytes
from sharding.theta import Theta
from sharding.theta.derived import DerivedStorage

INTERVAL_SECONDS = 3.0


def observe(
    theta: Theta, devices: Iterable[Device], report: Callable[[str], None], warn: Callable[[str], None]
) -> None:
    """From now on, `report` hears every few seconds how much of these devices' weights has been derived."""
    lock, done, reported = threading.Lock(), 0, time.monotonic()
    total: int | None = None

    def advance(nbytes: int) -> None:
        nonlocal done, reported, total
        with lock:
            done += nbytes
            if time.monotonic() - reported >= INTERVAL_SECONDS:
                total = _derived_bytes(theta, devices) if total is None else total
                report(
                    f"deriving the weights: {format_bytes(done)}"
                    + (f" of {format_bytes(total)}" if done <= total else "")
                )
                reported = time.monotonic()

    theta.observer.advance, theta.observer.warn = advance, warn


def _derived_bytes(theta: Theta, devices: Iterable[Device]) -> int:
    return sum(
        math.prod(stop - start for start, stop in piece.ranges) * np.dtype(parameter.dtype).itemsize
        for device in devices
        for parameter in device.parameters
        for piece in unfold_experts(parameter.pieces)
        if (tensor := theta.tensor_named(piece.key)) is not None
        and isinstance(tensor.storage, DerivedStorage)
    )
