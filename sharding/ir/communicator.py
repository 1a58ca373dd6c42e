"""The memory through which the CPU ranks of one host reduce and gather, as modules and hosts both see it."""

from typing import NamedTuple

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
