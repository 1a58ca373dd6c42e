"""One call of a decoder, for the code that stands in for transformers' and is not passed its inputs."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from sharding.errors import InputError
from sharding.frontends.decoders import positions_from
from sharding.ir.site import refusal
from sharding.trace.declared_state import Need, declare_state
from sharding.trace.sites import innermost

OWN_MODULE = "shardc cannot run this with a cache; `model.factory` exports a model's plain `forward`"


@dataclass(frozen=True)
class Step:
    start: Tensor
    count: Tensor
    page_table: Tensor
    slots: Tensor | None
    total: Tensor | None
    dtype: torch.dtype
    window_table: Tensor | None
    cache_dtype: str | None

    def positions(self, length: int) -> Tensor:
        """Padding repeats a row's last position, so that it stays within any table of positions."""
        positions, last = positions_from(self.start, length), (self.start + self.count - 1)[:, None]
        return torch.where(positions < last, positions, last).long()


current_step: ContextVar[Step] = ContextVar("current_step")


def unsupported(cause: str) -> InputError:
    """A refusal at the line of the model that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("transformers.models."):
        frame = frame.f_back
    return refusal(cause, innermost([(frame, frame.f_lineno)] if frame else []), OWN_MODULE)


def state_for(need: Need) -> Tensor:
    if (state := declare_state(need)) is None:
        raise unsupported(f"it keeps a {need.label} outside its one list of repeated layers")
    return state
