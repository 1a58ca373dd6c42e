"""One call of a decoder, for the code that stands in for transformers' and is not passed its inputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Literal

import torch
from torch import Tensor

from sharding.errors import InputError
from sharding.frontends.decoders import positions_from
from sharding.ir.source_location import refusal
from sharding.trace.declared_state import Need, declare_state
from sharding.trace.source_locations import innermost

OWN_MODULE = "shardc cannot run this with a cache; `model.factory` exports a model's plain `forward`"


@dataclass(frozen=True)
class SourcePages:
    """Where an encoder's positions are in the pool of `source_pages`."""

    count: Tensor
    table: Tensor


@dataclass(frozen=True)
class Step:
    start: Tensor
    count: Tensor
    page_table: Tensor
    dtype: torch.dtype
    cache_dtype: str | None = None
    slots: Tensor | None = None
    total: Tensor | None = None
    window_table: Tensor | None = None
    image_ends: Tensor | None = None  # for each token, where the image ends that it sees whole; else 0
    source: SourcePages | None = None
    # `encode` runs the encoder, and then the decoder, whose cross-attention remembers what it is given.
    phase: Literal["encoding", "remembering", "decoding"] = "decoding"

    @classmethod
    def over(cls, source: SourcePages, dtype: torch.dtype) -> "Step":
        return cls(source.count, source.count, source.table, dtype, source=source, phase="encoding")

    @contextmanager
    def current(self) -> Iterator[None]:
        token = current_step.set(self)
        try:
            yield
        finally:
            current_step.reset(token)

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
