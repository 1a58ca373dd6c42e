"""Where in a model's source an operation comes from."""

import os
import sys
from collections.abc import Iterable
from types import FrameType

import torch

from sharding.ir.source_location import SourceLocation

MASK_HINT = "keep the shape fixed, and mask with `torch.where`"

_OWN_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_model_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith((*_OWN_FOLDERS, "<")) and os.path.dirname(file) != _STANDARD_LIBRARY


def innermost(frames: Iterable[tuple[FrameType, int]]) -> SourceLocation | None:
    """The first of these frames and line numbers that is in a model's code."""
    locations = (
        SourceLocation(f.f_code.co_filename, line, f.f_code.co_qualname)
        for f, line in frames
        if is_model_code(f)
    )
    return next(locations, None)


def current_location() -> SourceLocation | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_model_code(frame):
        frame = frame.f_back
    return innermost([(frame, frame.f_lineno)] if frame else [])
