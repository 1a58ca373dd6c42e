"""A repeated layer or expert is described once, with a placeholder where its number stands in a key."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from sharding.bundle.manifest import (
    Device,
    Manifest,
    Parameter,
    Piece,
    RepeatedParameter,
    RepeatedTensor,
    Stage,
    Stored,
)

LAYER, EXPERT = "{layer}", "{expert}"
MAX_UNFOLDED = 5_000_000  # tensors and parameters; the largest models have a twentieth of that

_NUMBER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?![^.])")


def without_number(key: str, placeholder: str) -> tuple[str, int] | None:
    """A key with its first number as `LAYER`, or its last as `EXPERT`, and that number."""
    numbers = [] if placeholder in key else list(_NUMBER.finditer(key))
    if not numbers:
        return None
    found = numbers[0 if placeholder == LAYER else -1]
    return key[: found.start()] + placeholder + key[found.end() :], int(found[0])


def for_any_layer(key: str, name: str) -> str:
    """A name that goes with a key, with `LAYER` in place of the number of that key's layer."""
    own, other = without_number(key, LAYER), without_number(name, LAYER)
    return other[0] if own and other and own[1] == other[1] else name


def in_layer_of(key: str, template: str) -> str:
    own = without_number(key, LAYER)
    return template.replace(LAYER, str(own[1])) if own else template


def fold_experts(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """One piece for each run of numbered keys that are stacked along a new first dimension."""
    folded: list[Piece] = []
    runs: dict[object, int] = {}  # what the next piece of a run would be, to the run's place
    for piece in pieces:
        numbered = len(piece.at) > len(piece.ranges) and without_number(piece.key, EXPERT)
        if not numbered:
            folded.append(piece)
            continue
        (key, number), (first, *rest) = numbered, piece.at
        place = runs.pop((key, piece.ranges, number, *piece.at), len(folded))
        if place == len(folded):
            folded.append(Piece(key, piece.ranges, piece.at))
        run = folded[place]
        folded[place] = Piece(key, run.ranges, run.at, (number - (first - run.at[0]), number + 1))
        runs[key, piece.ranges, number + 1, first + 1, *rest] = place
    return tuple(folded)


def unfold_experts(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        if piece.experts is None:
            yield piece
            continue
        for step, number in enumerate(range(*piece.experts)):
            at = (piece.at[0] + step, *piece.at[1:])
            yield Piece(piece.key.replace(EXPERT, str(number)), piece.ranges, at)


def template_of(parameter: Parameter) -> tuple[Parameter, int] | None:
    """The parameter with `LAYER` in its name and keys, and the number that stood there."""
    names = [without_number(it, LAYER) for it in (parameter.name, *(piece.key for piece in parameter.pieces))]
    found = [name for name in names if name]
    if len(found) < len(names) or len({layer for _, layer in found}) > 1:
        return None
    (name, layer), *keys = found
    pieces = tuple(replace(piece, key=key) for piece, (key, _) in zip(parameter.pieces, keys, strict=True))
    return replace(parameter, name=name, pieces=pieces), layer


def in_layer(template: Parameter, layer: int) -> Parameter:
    pieces = tuple(
        Piece(it.key.replace(LAYER, str(layer)), it.ranges, it.at, it.experts) for it in template.pieces
    )
    return Parameter(
        template.name.replace(LAYER, str(layer)), template.dtype, template.shape, pieces, template.values
    )


def fold(manifest: Manifest) -> Manifest:
    """As the file has it."""
    tensors, repeated = _fold_tensors(manifest.weights.tensors)
    weights = replace(manifest.weights, tensors=tensors, repeated=repeated)
    return with_devices(replace(manifest, weights=weights), _fold_device)


def unfolded_count(manifest: Manifest) -> int:
    """How many tensors and parameters its placeholders stand for, and the longest run of pieces."""

    def length(experts: tuple[int, int] | None) -> int:
        return max(1, experts[1] - experts[0]) if experts else 1

    tensors = sum(len(it.layers) * length(it.experts) for it in manifest.weights.repeated)
    repeated = [it for device in manifest.devices for it in device.repeated]
    parameters = [*repeated, *(it for device in manifest.devices for it in device.parameters)]
    longest = max((length(piece.experts) for it in parameters for piece in it.pieces), default=0)
    return tensors + sum(len(it.layers) for it in repeated) + longest


def unfold(manifest: Manifest) -> Manifest:
    tensors = dict(manifest.weights.tensors)
    for it in manifest.weights.repeated:
        for key in (it.key.replace(LAYER, str(layer)) for layer in it.layers):
            keys = (
                [key.replace(EXPERT, str(expert)) for expert in range(*it.experts)] if it.experts else [key]
            )
            tensors |= dict.fromkeys(keys, it.stored)
    weights = replace(manifest.weights, tensors=tensors, repeated=())
    return with_devices(replace(manifest, weights=weights), _unfold_device)


def with_devices(manifest: Manifest, change: Callable[[Device], Device]) -> Manifest:
    def changed(stage: Stage) -> Stage:
        experts = stage.experts and changed(stage.experts)
        return replace(stage, devices=tuple(map(change, stage.devices)), experts=experts)

    return replace(manifest, stages=tuple(map(changed, manifest.stages)))


def _fold_device(device: Device) -> Device:
    single: list[Parameter] = []
    layers_of: dict[Parameter, list[int]] = defaultdict(list)
    for parameter in device.parameters:
        if numbered := template_of(parameter):
            layers_of[numbered[0]].append(numbered[1])
        else:
            single.append(parameter)
    repeated = (RepeatedParameter(**vars(it), layers=tuple(layers)) for it, layers in layers_of.items())
    return replace(device, parameters=tuple(single), repeated=tuple(repeated))


def _unfold_device(device: Device) -> Device:
    repeated = (in_layer(template, layer) for template in device.repeated for layer in template.layers)
    return replace(device, parameters=(*device.parameters, *repeated), repeated=())


def _fold_tensors(tensors: Mapping[str, Stored]) -> tuple[dict[str, Stored], tuple[RepeatedTensor, ...]]:
    single: dict[str, Stored] = {}
    experts_of: dict[tuple[str, Stored, int], list[int]] = defaultdict(list)
    for key, stored in sorted(tensors.items()):
        if EXPERT in key or not (numbered := without_number(key, LAYER)):
            single[key] = stored
        elif inner := without_number(numbered[0], EXPERT):
            experts_of[inner[0], stored, numbered[1]].append(inner[1])
        else:
            experts_of[numbered[0], stored, numbered[1]] = []
    layers_of: dict[tuple[str, Stored, tuple[int, int] | None], list[int]] = defaultdict(list)
    for (key, stored, layer), experts in experts_of.items():
        for run in _runs(experts) or [None]:
            layers_of[key, stored, run].append(layer)
    return single, tuple(
        RepeatedTensor(key, stored, tuple(sorted(layers)), run)
        for (key, stored, run), layers in layers_of.items()
    )


def _runs(numbers: Iterable[int]) -> list[tuple[int, int] | None]:
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == number else number, number + 1))
    return [*runs]
