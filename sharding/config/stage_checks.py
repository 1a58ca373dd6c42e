"""Checks that stages which are spelled out hold each layer and each device once."""

from collections.abc import Sequence
from itertools import pairwise

from sharding.config.types import StageSpec
from sharding.errors import InputError


def spell_range(indices: range) -> str:
    """A range as a config spells it: `0-11`, or `5`."""
    return f"{indices[0]}-{indices[-1]}" if indices[0] != indices[-1] else str(indices[0])


def _layers_are(layers: range) -> str:
    return f"layers {spell_range(layers)} are" if len(layers) > 1 else f"layer {layers[0]} is"


def check_stages(stages: Sequence[StageSpec]) -> None:
    for before, stage in pairwise(stages):
        if stage.layers.stop <= before.layers.start:
            raise InputError(
                f"{_layers_are(stage.layers)} listed after {spell_range(before.layers)}",
                at=stage.layers_at,
                hint="list the stages in the order of their layers",
            )
    placed = 0
    for stage in stages:
        hint = f"the stage before ends at layer {placed - 1}" if placed else "layers count from 0"
        if missed := range(placed, stage.layers.start):
            raise InputError(f"{_layers_are(missed)} in no stage", at=stage.layers_at, hint=hint)
        if twice := range(stage.layers.start, min(placed, stage.layers.stop)):
            hint += "; a range includes both its ends"
            raise InputError(f"{_layers_are(twice)} in two stages", at=stage.layers_at, hint=hint)
        placed = stage.layers.stop
    _check_devices(stages)


def _check_devices(stages: Sequence[StageSpec]) -> None:
    stage_of: dict[int, int] = {}
    for index, stage in enumerate(stages):
        for group, device in ((it, device) for it in stage.groups for device in it.devices):
            if device in stage_of:
                first = stage_of[device]
                fault = f"twice in stage {index}" if first == index else f"in two stages, {first} and {index}"
                hint = "each device runs one module, so give this one another number"
                raise InputError(f"device {device} is {fault}", at=group.devices_at, hint=hint)
            stage_of[device] = index


def check_depth(stages: Sequence[StageSpec], layers: int) -> None:
    """The stages end where the model does."""
    hint = f"the model has {layers} layers, numbered {spell_range(range(layers))}"
    for stage in stages:
        if absent := range(max(layers, stage.layers.start), stage.layers.stop):
            raise InputError(f"{_layers_are(absent)} not in the model", at=stage.layers_at, hint=hint)
    if missed := range(stages[-1].layers.stop, layers):
        raise InputError(f"{_layers_are(missed)} in no stage", at=stages[-1].layers_at, hint=hint)
