"""A step whose drafts have failed while it is under way skips the stages that it has not reached."""

import numpy as np

from sharding.runtime.device.loaded import Values

MARK = "is dropped"  # no model's input or result has a space in its name


def new_mark() -> Values:
    """It is added to a step's inputs, and stays the same array wherever those go within a process."""
    return {MARK: np.zeros(1, np.int32)}


def drop(mark: Values) -> None:
    mark[MARK][0] = 1


def is_dropped(values: Values) -> bool:
    return MARK in values and bool(values[MARK][0])
