"""What building a stage finds out, as plain data. With it in the cache, an export needs no torch."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from sharding.bundle.manifest import InputSpec, TensorSpec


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
    model_inputs: tuple[InputSpec, ...]
    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    collectives: dict[str, int]  # how often one call of the stage runs each
    gathers: tuple[tuple[str, str], ...]  # the weight whose split had to be undone, and the function that did
    ranks: tuple[RankRecord, ...]

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = json.loads(
            data, object_hook=lambda members: {key: _frozen(it) for key, it in members.items()}
        )
        ranks = (
            RankRecord(it["source"], tuple(Slot(**slot) for slot in it["slots"]), _specs(it["caches"]))
            for it in fields["ranks"]
        )
        return cls(
            tuple(InputSpec(**spec) for spec in fields["model_inputs"]),
            _specs(fields["arguments"]),
            _specs(fields["results"]),
            fields["collectives"],
            fields["gathers"],
            tuple(ranks),
        )


def _specs(specs: Any) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(**spec) for spec in specs)


def _frozen(item: Any) -> Any:
    return tuple(map(_frozen, item)) if isinstance(item, list) else item
