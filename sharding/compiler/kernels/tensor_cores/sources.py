"""A Triton kernel as data: all that decides its code, and that code."""

import hashlib
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Pointer:
    element: str  # as Triton names it


@dataclass(frozen=True)
class Integer:
    """A size that is known only as the kernel runs."""


@dataclass(frozen=True)
class Source:
    label: str
    function: str  # a module of `triton_source` and a function of it, with a dot between
    arguments: tuple[tuple[str, object], ...]  # by name: the two above, constants, or tuples of any
    warps: int
    stages: int  # of the loads' pipeline; it gets fewer if shared memory is short
    driver: str
    architecture: str
    shared_limit: int

    @cached_property
    def name(self) -> str:
        return f"{self.label}_{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Binary:
    image: bytes  # PTX, or AMD's code object
    threads: int
    shared: int  # the bytes that a launch must ask for
