"""What CPU ranks reduce and gather through, as modules and hosts both see it."""

from enum import Enum
from typing import NamedTuple

NATIVE_COLLECTIVE = "step_exchange"  # the function of a CPU's module; earlier releases' make no C calls
LINE = 64  # bytes; each rank's counter has a cache line to itself, after the line of the abort flag


class Communicator(NamedTuple):
    """What a rank's module is told, as int64 values in the rank's own memory."""

    flags: int  # the address of the abort flag, and of the counts of the rounds that each rank has posted
    slots: int  # the address of two sets of a slot for each rank; rounds take the sets in turn
    slot_bytes: int
    rank: int
    ranks: int
    spins: int  # how often to look at a counter before giving up the core
    yields: int  # and how often to do that before sleeping
    sleep_seconds: int = 0  # a `struct timespec`
    sleep_nanoseconds: int = 50_000
    # Between hosts, the addresses of two lists of C calls that take the slots' place. Each ends with a 0.
    reducing: int = 0
    gathering: int = 0


CALL_WORDS = 8  # a function's address and its arguments; each is two int64: a `Given` or 0, and a constant


class Given(Enum):
    """An argument of such a call that the module fills in."""

    SOURCE = 1  # the address of this rank's part
    TARGET = 2  # and of the result
    BYTES = 3  # of this rank's part
    FLOATS = 4
