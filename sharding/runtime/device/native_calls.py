"""Collectives that a CPU's module makes by calling a C library, so that no Python runs between layers."""

from collections.abc import Sequence
from ctypes import c_int64
from dataclasses import dataclass

import numpy as np

from sharding.ir.communicator import CALL_WORDS, Communicator, Given
from sharding.runtime.device.shared_memory import Connection
from sharding.theta.layout import Array

Call = Sequence[int | Given]  # the address of a function that gives 0 on success, and then its arguments


@dataclass(frozen=True)
class NativeCalls:
    reducing: Sequence[Call]
    gathering: Sequence[Call]


class NativeConnection(Connection):
    def __init__(self, calls: NativeCalls, rank: int, ranks: int) -> None:
        self._tables = _table(calls.reducing), _table(calls.gathering)
        flags, (reducing, gathering) = np.zeros(1, np.int64), (it.ctypes.data for it in self._tables)
        communicator = Communicator(flags.ctypes.data, 0, 0, rank, ranks, 0, 0)
        super().__init__(flags, communicator._replace(reducing=reducing, gathering=gathering))


def _table(calls: Sequence[Call]) -> Array:
    table = np.zeros((len(calls) + 1, CALL_WORDS, 2), np.int64)
    for row, call in zip(table, calls, strict=False):
        row[: len(call)] = [
            (word.value, 0) if isinstance(word, Given) else (0, c_int64(word).value) for word in call
        ]
    return table
