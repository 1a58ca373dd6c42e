"""How every decoder is traced: as one row that holds all the tokens of a step."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.ir.batch import BATCH_SHAPES, Batch
from sharding.ir.functions import STEP
from sharding.ir.outline import State
from sharding.ir.paging import POOLS
from sharding.trace.ops import look_up
from sharding.trace.tracer import Traceable

UNLIMITED = 2**20  # the code holds for every size, so `limits` are no part of its modules


def traceable_decoder(
    module: nn.Module,
    layers: Sequence[nn.Module],
    states: tuple[State, ...],
    results_of: Callable[[Batch[Tensor], Mapping[str, Tensor]], dict[str, Tensor]],
    *,
    refills: bool = False,
    has_slots: bool = False,
    keeps_windows: bool = False,
    further: Sequence[InputSpec] = (),
) -> Traceable:
    """`results_of` takes a batch, and all inputs and states by name. Its `logits` are [outputs, vocab]."""
    optional = {"total": refills, "slots": has_slots, "window_table": keeps_windows}
    usual = (InputSpec(name, shape, "int32") for name, shape in BATCH_SHAPES.items())
    inputs = (*(spec for spec in usual if optional.get(spec.name, True)), *further)

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        return results_of(Batch.among(given), given)

    shared = tuple(spec.name for spec in inputs if spec.name != "tokens")
    return Traceable(module, layers, inputs, unlimited(inputs), call, shared, states, name=STEP)


def unlimited(inputs: Sequence[InputSpec]) -> dict[str, int]:
    named = (size for spec in inputs for size in spec.shape if isinstance(size, str))
    return dict.fromkeys([*named, *POOLS], UNLIMITED)


def wanted_rows(hidden: Tensor, batch: Batch[Tensor]) -> Tensor:
    """[outputs, width], out of [1, step, width]."""
    return look_up(hidden.flatten(0, 1), batch.wanted)
