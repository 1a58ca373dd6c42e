"""State that a layer asks for while it is traced, for models whose state is not known beforehand."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from sharding.ir.outline import State
from sharding.ir.paging import PAGES


@dataclass(frozen=True)
class Need:
    """A `State` as a layer asks for it."""

    label: str
    kind: Literal["paged", "per_row"]
    shape: tuple[int, ...]
    dtype: str | None = None
    is_shared: bool = False  # with every other layer that needs this label
    window: int = 0
    pool: str = PAGES
    budget: int = 0
    index_flops: float = 0
    index_scores: float = 0

    def as_state(self, name: str) -> State:
        return State(
            name, (), **{key: it for key, it in vars(self).items() if key not in ("label", "is_shared")}
        )


provider: ContextVar[Callable[[Need], Tensor | None]] = ContextVar("provider")


def declare_state(need: Need) -> Tensor | None:
    """The running layer's state, and None outside the layers. Each call gives another."""
    return provider.get()(need)


class DeclaredStates:
    """The states of a whole model, each with the tensor that stands for it."""

    def __init__(self, blank: Callable[[Sequence[int | str], str | None], Tensor]) -> None:
        self._blank = blank
        self.states: dict[str, State] = {}
        self.tensors: dict[str, Tensor] = {}

    def stand_in(self, need: Need) -> Tensor:
        return self._blank(need.as_state("").dimensions, need.dtype)

    def of_layer(self, need: Need, layer: int) -> Tensor:
        name = need.label if need.is_shared else f"layers.{layer}.{need.label}"
        while name in self.states and not need.is_shared:
            name += "+"
        if name not in self.states:
            self.states[name] = need.as_state(name)
            self.tensors[name] = self.stand_in(need)
        self.states[name] = replace(self.states[name], layers=(*self.states[name].layers, layer))
        return self.tensors[name]
