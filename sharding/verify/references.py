"""What the unsharded float32 model gives for each trial: its outputs, and what its layers return."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sharding.bundle import Bundle
from sharding.errors import InputError
from sharding.frontends.protocol import Reference
from sharding.ir.batch import Batch
from sharding.ir.functions import DRAFT, ENCODE
from sharding.ir.paging import pages_for
from sharding.ir.stage_assignment import layer_result_name
from sharding.theta.layout import Array
from sharding.trace.model_code import blaming_the_model
from sharding.trace.torch_private import pytree
from sharding.verify.recorded_calls import Passage, Trial
from sharding.verify.streaming import as_torch, streamed

Expected = dict[str, Array]

_LARGEST = {
    "float32": 1e15,
    "bfloat16": 1e4,
    "float16": 1e4,
}  # so that a square can still be held, or the number


def expected_of_decoder(bundle: Bundle, reference: Reference, passage: Passage) -> list[Expected]:
    """Rows are run whole, from their first token, so the reference keeps no state between calls."""
    asked = sorted({token for trial in passage.trials for token in trial.answered})
    logits: dict[tuple[int, int], Array] = {}
    hidden: list[Expected] = []
    for row in range(len(passage.tokens)):
        own = [token for token in asked if token[0] == row]
        found, seen = run_row(bundle, reference, passage, row, [position for _, position in own])
        logits.update(zip(own, found, strict=True))
        hidden.append(
            {
                name: it[0]
                for name, it in seen.items()
                if it.dtype.kind == "f" and it.shape[:2] == (1, passage.tokens.shape[1])
            }
        )

    def expected(trial: Trial) -> Expected:
        if trial.function == ENCODE:
            return expected_of_encoder(bundle, reference, trial.inputs)
        handed = {name: np.stack([hidden[row][name][at] for row, at in trial.computed]) for name in hidden[0]}
        return handed | (
            {"logits": np.stack([logits[it] for it in trial.answered])} if trial.answered else {}
        )

    return list(map(expected, passage.trials))


def expected_of_encoder(bundle: Bundle, reference: Reference, inputs: Mapping[str, Array]) -> Expected:
    with _watching(bundle, reference) as seen:
        results = reference.traceable.programs[ENCODE].call(
            {name: as_torch(it) for name, it in inputs.items()}
        )
    # A layer's further results, such as a position bias, have another form in the bundle.
    hidden = {name: it for name, it in seen.items() if name.endswith(".0")}
    return hidden | {name: it.numpy() for name, it in results.items()}


def expected_of_draft(bundle: Bundle, reference: Reference, trial: Trial) -> Expected:
    with _watching(bundle, reference):
        results = reference.traceable.programs[DRAFT].call(
            {name: as_torch(it) for name, it in trial.inputs.items()}
        )
    return {name: it.numpy() for name, it in results.items()}


def run_row(
    bundle: Bundle, reference: Reference, passage: Passage, row: int, wanted: Sequence[int]
) -> tuple[Array, Expected]:
    """The logits after the wanted positions, and what the layers handed on."""
    tokens, zero = torch.from_numpy(passage.tokens[row]), torch.zeros(1, dtype=torch.int32)
    table = torch.arange(pages_for(len(tokens)), dtype=torch.int32)[None]
    given = Batch(
        tokens,
        positions=torch.arange(len(tokens), dtype=torch.int32),
        offsets=zero,
        start=zero,
        count=zero + len(tokens),
        page_table=table,
        wanted=torch.tensor(wanted, dtype=torch.int32),
        total=torch.full_like(tokens, len(tokens)),
        slots=zero,
        window_table=table,
    ).named()
    if source := passage.image.source if passage.image else passage.source:
        given |= {name: as_torch(it) for name, it in source.inputs.items()}
    if passage.image:
        given["image_ends"] = torch.zeros_like(tokens)
        given["image_ends"][passage.image.at] = passage.image.end
    for state in reference.traceable.states:
        given[state.name] = torch.zeros(()).expand(
            table.numel() if state.kind == "paged" else 1, *state.shape
        )
    with _watching(bundle, reference) as seen:
        return reference.traceable.call(given)["logits"].numpy(), seen


def first_taken(bundle: Bundle, reference: Reference, choices: Sequence[Trial]) -> tuple[Trial, Expected]:
    """The first call that the model takes, and whose results its dtype can hold; else the last that runs."""
    ran, failures = [], []
    for trial in choices:
        try:
            with _watching(bundle, reference) as seen:
                outputs = reference.traceable.call(
                    {name: as_torch(it.copy()) for name, it in trial.inputs.items()}
                )
                expected = seen | {name: tensor.clone().numpy() for name, tensor in outputs.items()}
        except InputError as failure:
            failures.append(failure)
            continue
        _check_same_outputs(bundle, outputs)
        ran.append((trial, expected))
        floats = (it for it in expected.values() if it.dtype.kind == "f")
        if all(np.abs(it).max(initial=0) < _LARGEST[bundle.manifest.model.dtype] for it in floats):
            return ran[-1]
    if not ran:
        failures[0].hint = failures[0].hint or "if it needs inputs of a certain kind, give some with --inputs"
        raise failures[0]
    return ran[-1]


def _check_same_outputs(bundle: Bundle, outputs: Mapping[str, Tensor]) -> None:
    """An output that only one side has could not be compared."""
    compiled = sorted(spec.name for spec in bundle.manifest.model.outputs)
    if sorted(outputs) != compiled:
        raise InputError(
            f"the module now returns {sorted(outputs)}, but the bundle {bundle.folder} returns {compiled}",
            hint="its code has changed since the export; export it again",
        )


@contextmanager
def _watching(bundle: Bundle, reference: Reference) -> Iterator[Expected]:
    """While a model runs, note those of its layers' results that some stage hands on."""
    ends = (it for stage in bundle.manifest.stages for it in (stage, stage.encode) if it)
    wanted = {spec.name for it in ends for spec in it.results}
    seen: Expected = {}
    layers = reference.traceable.layers
    turns = {layer: [at for at, other in enumerate(layers) if other is layer] for layer in layers}

    def note(layer: nn.Module, _: Any, result: Any) -> None:
        index = turns[layer].pop(0) if turns[layer][1:] else turns[layer][0]
        for position, tensor in enumerate(
            leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)
        ):
            if (name := layer_result_name(index, position)) in wanted:
                seen[name] = tensor.clone().numpy()

    with torch.inference_mode(), blaming_the_model(), ExitStack() as hooks:
        hooks.enter_context(streamed(reference.traceable.module, reference.weights))
        for layer in turns:
            hooks.enter_context(layer.register_forward_hook(note))
        yield seen
