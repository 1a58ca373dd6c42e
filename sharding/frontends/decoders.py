"""How every decoder is called: the signature of `prefill` and `decode`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.ir.outline import State
from sharding.ir.paging import POOLS, SLOTS
from sharding.trace.tracer import Traceable

UNLIMITED = 2**20  # the code holds for every size, so `limits` are no part of its modules


def traceable_decoder(
    module: nn.Module,
    layers: Sequence[nn.Module],
    states: tuple[State, ...],
    logits_of: Callable[[dict[str, Tensor]], Tensor],
    refills: bool = False,
    has_slots: bool = False,
    keeps_windows: bool = False,
    further: Sequence[InputSpec] = (),
) -> Traceable:
    """`logits_of` takes the inputs and the states by name, and gives those of each row's last token."""
    rows = ["start", "count", *["total"] * refills, *[SLOTS] * has_slots]
    tables = ["page_table", *["window_table"] * keeps_windows]
    inputs = (
        InputSpec("tokens", ("batch", "length"), "int32"),
        *(InputSpec(name, ("batch",), "int32") for name in rows),
        *(InputSpec(name, ("batch", "table"), "int32") for name in tables),
        *further,
    )
    shared = tuple(spec.name for spec in inputs[1:])
    return Traceable(
        module, layers, inputs, unlimited(inputs), lambda given: {"logits": logits_of(given)}, shared, states
    )


def unlimited(inputs: Sequence[InputSpec]) -> dict[str, int]:
    named = (size for spec in inputs for size in spec.shape if isinstance(size, str))
    return dict.fromkeys([*named, *POOLS], UNLIMITED)


def positions_from(start: Tensor, length: int) -> Tensor:
    """[batch, length]: where in its row each token of the step is."""
    return start.unsqueeze(1) + torch.arange(length, dtype=torch.int32, device=start.device)


def last_position(hidden: Tensor, count: Tensor) -> Tensor:
    """[batch, hidden]: each row's last real token. Unlike a gather, a mask needs no 64-bit index."""
    ordinals = torch.arange(1, hidden.shape[1] + 1, dtype=torch.int32, device=count.device)
    return torch.where((ordinals == count.unsqueeze(1)).unsqueeze(-1), hidden, 0.0).sum(1)
