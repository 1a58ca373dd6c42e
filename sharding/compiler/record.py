"""What building a stage finds out, as plain data. With it in the cache, an export needs no torch."""

from dataclasses import dataclass
from typing import Self

import msgspec

from sharding.bundle.manifest import InputSpec, Route, Signature, TensorSpec


@dataclass(frozen=True)
class Slot:
    """What fills a parameter: one part of the rank's shard of a weight, or a table."""

    weight: str = ""
    role: str = ""
    values: tuple[int, ...] | None = None


@dataclass(frozen=True)
class RankRecord:
    source: str  # the SHA-256 of its MLIR
    slots: tuple[Slot, ...]
    caches: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class StageRecord:
    model_inputs: dict[str, tuple[InputSpec, ...]]  # by function
    signatures: dict[str, Signature]  # of the functions that this stage has
    collectives: dict[str, int]  # how often one call of each of its programs runs each
    gathers: tuple[tuple[str, str], ...]  # the weight whose split had to be undone, and the function that did
    ranks: tuple[RankRecord, ...]
    routes: tuple[Route, ...] = ()  # of expert devices

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return msgspec.json.decode(data, type=cls)
