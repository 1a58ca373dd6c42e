"""One call of a decoder, for the code that stands in for transformers' and is not passed its inputs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FrameType
from typing import Literal

import torch
from torch import Tensor

from sharding.errors import InputError
from sharding.ir.batch import Batch, Rows
from sharding.ir.source_location import refusal
from sharding.trace.declared_state import Need, declare_state
from sharding.trace.source_locations import innermost

NO_SUCH_LAYER = "shardc has no cached form of this layer; docs/models.md lists the types that it runs"
# In which layers an image's tokens also attend to its later ones.
WholeImages = Literal["never", "in windows", "always"]


@dataclass(frozen=True)
class SourcePages:
    """Where an encoder's positions are in the pool of `source_pages`."""

    count: Tensor
    table: Tensor

    def rows(self) -> Rows[Tensor]:
        """Of the one source that `encode` takes."""
        zero = self.count * 0
        return Rows(zero, zero, self.count, self.table)


@dataclass(frozen=True)
class Step:
    """The call that is being traced: a decoder's `step`, or an `encode`, which has no batch."""

    decoded: Batch[Tensor] | None
    dtype: torch.dtype
    cache_dtype: str | None = None
    whole_images: WholeImages = "never"
    source: SourcePages | None = None
    # `encode` runs the encoder, and then the decoder, whose cross-attention remembers what it is given.
    phase: Literal["encoding", "remembering", "decoding", "drafting"] = "decoding"

    @property
    def batch(self) -> Batch[Tensor]:
        if self.decoded is None:
            raise unsupported("its encoder has a layer that keeps state")
        return self.decoded

    @contextmanager
    def current(self) -> Iterator[None]:
        token = current_step.set(self)
        try:
            yield
        finally:
            current_step.reset(token)

    def positions(self) -> Tensor:
        """[1, step]. While the decoder only remembers its source, it is given one token."""
        if self.decoded is None:
            return torch.zeros((1, 1), dtype=torch.long)
        return self.decoded.positions[None].long()


current_step: ContextVar[Step] = ContextVar("current_step")


def unsupported(cause: str) -> InputError:
    """A refusal at the line of the model that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("transformers.models."):
        frame = frame.f_back
    return refusal(cause, innermost([(frame, frame.f_lineno)] if frame else []), NO_SUCH_LAYER)


def state_for(need: Need) -> Tensor:
    if current_step.get().phase == "drafting":
        if need.kind != "paged":
            raise unsupported("its prediction layer keeps recurrent state, which `draft` cannot take back")
        need = replace(need, label=f"draft.{need.label}")
    if (state := declare_state(need)) is None:
        raise unsupported(f"it keeps a {need.label} outside its one list of repeated layers")
    return state
