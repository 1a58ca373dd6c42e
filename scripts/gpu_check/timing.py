"""A clock for shardc and for torch alike."""

import statistics
import time
from collections.abc import Callable

import torch

PEER = "cuda" if torch.cuda.is_available() else "cpu"  # torch calls ROCm `cuda` too


def seconds(work: Callable[[], object]) -> float:
    """The median of three, after one to warm up."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        if PEER == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def noise(*shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=PEER).mul_(scale)
