"""What fills each parameter of a stage's modules, in the manifest's words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sharding.bundle.manifest import Parameter, Piece
from sharding.bundle.repeats import fold_experts, in_layer, template_of
from sharding.compiler.record import Slot
from sharding.ir.outline import Weight
from sharding.plan.types import Stage
from sharding.theta import Dense


def as_parameter(weight: Weight, role: str, part: Dense) -> Parameter:
    """It goes by its key in the checkpoint, so that IREE's own tools can load a whole one."""
    pieces = fold_experts(Piece(piece.key, piece.ranges, piece.at) for piece in part.pieces())
    name = f"{weight.name}.{role}".removesuffix(".values") if weight.stacked else pieces[0].key
    return Parameter(name, part.dtype.name, part.shape, pieces)


class StageParameters:
    """Listing a shard of hundreds of experts is slow, so that is done for one layer of each kind."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._wholes: dict[tuple[str, str], tuple[Parameter, int] | None] = {}
        self._shards: dict[object, tuple[Parameter, int] | None] = {}

    def of(self, slots: Sequence[Slot], rank: int) -> tuple[Parameter, ...]:
        uses: Counter[str] = Counter()

        def unique(name: str) -> str:
            uses[name] += 1
            return name if uses[name] == 1 else unique(f"{name}#{uses[name]}")

        parameters = (
            self._shard(slot, rank)
            if slot.values is None
            else Parameter("table", "int32", (len(slot.values),), values=slot.values)
            for slot in slots
        )
        return tuple(replace(it, name=unique(it.name)) for it in parameters)

    def _shard(self, slot: Slot, rank: int) -> Parameter:
        placed = self._stage.weights[slot.weight]
        weight, shard = placed.weight, placed.sharded.shards[rank].parts()[slot.role]
        if weight.stacked and (slot.weight, slot.role) not in self._wholes:
            whole = as_parameter(weight, slot.role, weight.tensor.parts()[slot.role])
            self._wholes[slot.weight, slot.role] = template_of(whole)
        if numbered := self._wholes.get((slot.weight, slot.role)):
            kind = numbered[0], weight.tensor.quantization, placed.sharded.placement, rank
            if kind not in self._shards:
                self._shards[kind] = template_of(as_parameter(weight, slot.role, shard))
            if template := self._shards[kind]:
                return in_layer(template[0], numbered[1])
        return as_parameter(weight, slot.role, shard)
