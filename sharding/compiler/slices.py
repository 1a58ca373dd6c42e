"""The encoder of an image or a sound, cut into slices of layers between which a device can do steps."""

from collections.abc import Sequence
from itertools import pairwise

from sharding.bundle.manifest import Signature
from sharding.ir.encoder import Encoder
from sharding.ir.functions import slice_name
from sharding.ir.graph import ModelGraph
from sharding.partition.stages import StageGraph, cut

_SLICES = 8  # each then takes about as long as a chunk of a prompt


def cut_into_slices(
    trace: ModelGraph, encoder: Encoder, stages: Sequence[range]
) -> dict[str, list[StageGraph | None]]:
    """For each slice, what `cut` gives for a whole program. Only one stage has a graph."""
    edges = {*(encoder.layers * it // _SLICES for it in range(_SLICES)), *(stage.start for stage in stages)}
    ranges = [range(*pair) for pair in pairwise([*sorted(edges), stages[-1].stop])]
    found = [(layers, graph) for layers, graph in zip(ranges, cut(trace, ranges), strict=True) if graph]
    return {
        slice_name(number): [graph if layers.start in stage else None for stage in stages]
        for number, (layers, graph) in enumerate(found)
    }


def joined_signature(slices: Sequence[Signature], inputs: Sequence[str]) -> Signature:
    """That of one function which calls these in turn. It takes the model's `inputs` first, in their order."""
    taken = {spec.name: spec for spec in slices[0].arguments}
    for before, signature in pairwise(slices):
        handed = {spec.name for spec in before.results}
        taken |= {spec.name: spec for spec in signature.arguments if spec.name not in handed}
    order = [*(name for name in inputs if name in taken), *(name for name in taken if name not in inputs)]
    return Signature(tuple(taken[name] for name in order), slices[-1].results)
