"""Times commands, follows their memory, and sums up repeated measurements."""

import os
import shlex
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import psutil

Result = TypeVar("Result")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MEMORY_INTERVAL_SECONDS = 0.05
BANDWIDTH_BYTES = 2**30  # far more than any CPU's caches


class MeasurementError(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    stdout: str
    seconds: float
    peak_bytes: int  # resident, of all its processes together; 0 unless watched


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def execute(*command: object, watch_memory: bool = False, env: Mapping[str, str] | None = None) -> Finished:
    words = [str(word) for word in command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    ended = threading.Event()
    start = time.perf_counter()
    with (
        subprocess.Popen(words, env={**os.environ, **(env or {})}, **pipes) as process,
        ThreadPoolExecutor() as pool,
    ):
        peak = pool.submit(_peak_bytes, psutil.Process(process.pid), ended) if watch_memory else None
        try:
            stdout, stderr = process.communicate()
            seconds = time.perf_counter() - start
        finally:
            ended.set()
    if process.returncode:
        raise MeasurementError(
            f"`{shlex.join(words)[:300]}` ended with {process.returncode}:\n{stderr[-3000:]}"
        )
    return Finished(stdout, seconds, peak.result() if peak else 0)


def _peak_bytes(root: psutil.Process, ended: threading.Event) -> int:
    peak = 0
    while not ended.wait(MEMORY_INTERVAL_SECONDS):
        with suppress(psutil.NoSuchProcess):
            # A child between vfork and exec shares its parent's memory, and reports the very same figures.
            distinct = {process.memory_info() for process in (root, *root.children(recursive=True))}
            peak = max(peak, sum(memory.rss for memory in distinct))
    return peak


def in_turns(repeats: int, *subjects: Callable[[], Result]) -> list[list[Result]]:
    """Each subject's results. They take turns, so that a slow minute of the machine falls on all alike."""
    rounds = [[subject() for subject in subjects] for _ in range(repeats)]
    return [list(results) for results in zip(*rounds, strict=True)]


def memory_bandwidth(cores: int = CORES) -> float:
    """Bytes a second that the cores together read, at best."""
    parts = np.array_split(np.ones(BANDWIDTH_BYTES // 4, np.int32), cores)
    seconds = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return BANDWIDTH_BYTES / min(seconds)


def blas_flops(cores: int) -> float:
    """What torch's float32 product keeps up on so many cores, in the faster of its two libraries.

    On an AMD CPU, MKL may leave AVX-512 unused, where oneDNN takes it.
    """
    import torch

    torch.set_num_threads(cores)

    def rate(matrix: torch.Tensor) -> float:
        seconds = timeit.repeat(lambda: torch.nn.functional.linear(matrix, matrix), repeat=15, number=1)
        return 2 * len(matrix) ** 3 / statistics.median(seconds)

    ones = torch.ones(2048, 2048)
    return max(rate(ones), rate(ones.to_mkldnn()))


@dataclass(frozen=True)
class Figure:
    values: Sequence[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        low, high = rounded(min(self.values)), rounded(max(self.values))
        return f"{rounded(self.median)} {self.unit}" + (f" ({low} to {high})" if low != high else "")


def rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
