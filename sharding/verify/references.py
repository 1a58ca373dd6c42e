"""What the unsharded float32 model gives for each trial: its outputs, and what its layers return."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sharding.bundle import Bundle
from sharding.config.types import Factory
from sharding.errors import InputError
from sharding.graph.factory import bind_own, build_own
from sharding.graph.model_code import blaming_the_model
from sharding.graph.stages import layer_result_name
from sharding.graph.subjects import repeated_layers, run_own
from sharding.models.build import build_model
from sharding.models.paging import PAGE_SIZE, pages_for
from sharding.models.settings import read_settings
from sharding.plan.binding import outline_family
from sharding.theta import Lazy, Theta
from sharding.theta.layout import Array
from sharding.verify.streaming import as_torch, streamed
from sharding.verify.transformers_model import load_with_transformers
from sharding.verify.trials import Trial

Expected = dict[str, Array]


@dataclass(frozen=True)
class _Reference:
    model: nn.Module
    layers: Sequence[nn.Module]
    weights: Mapping[str, Lazy]  # those that the model does not hold itself


def expected_of_decoder(
    bundle: Bundle, theta: Theta, reference: str, tokens: Array, trials: Sequence[Trial]
) -> list[Expected]:
    """Each trial's rows are run from their first token, so the reference keeps no cache between calls."""
    ends = torch.from_numpy(np.concatenate([it.inputs["start"] + it.inputs["count"] for it in trials]))
    rows = torch.from_numpy(tokens).repeat(len(trials), 1)
    subject = _family(theta, reference)
    model = subject.model
    with _watching(bundle, subject) as seen:
        if reference == "transformers":
            logits = model(input_ids=rows.long(), use_cache=False).logits[torch.arange(len(ends)), ends - 1]
        else:
            settings = read_settings(theta.config)
            table = torch.arange(len(rows) * pages_for(rows.shape[1]), dtype=torch.int32).view(len(rows), -1)
            empty = torch.zeros(table.numel(), 2, settings.kv_heads, PAGE_SIZE, settings.head_dim)
            total = {"total": ends} if settings.refill_at else {}
            logits, _ = model(rows, torch.zeros_like(ends), ends, table, [empty] * settings.layers, **total)
    expected = []
    for number, trial in enumerate(trials):
        own = np.arange(len(tokens)) + number * len(tokens)
        positions = trial.inputs["start"][:, None] + np.arange(trial.inputs["tokens"].shape[1])
        hidden = {name: values[own[:, None], positions] for name, values in seen.items()}
        expected.append(hidden | {"logits": logits[own].numpy()})
    return expected


def expected_of_forward(
    bundle: Bundle, theta: Theta, reference: str, trials: Sequence[Trial], allow_code: bool
) -> list[Expected]:
    is_own = bundle.manifest.model.factory is not None
    subject = _own(bundle, theta, reference, allow_code) if is_own else _family(theta, reference)
    expected = []
    for trial in trials:
        with _watching(bundle, subject) as seen:
            inputs = {name: as_torch(array.copy()) for name, array in trial.inputs.items()}
            outputs = run_own(
                subject.model, inputs if is_own else {name: it.long() for name, it in inputs.items()}
            )
            expected.append(seen | {name: tensor.clone().numpy() for name, tensor in outputs.items()})
        if is_own:
            _check_same_outputs(bundle, outputs)
    return expected


def _check_same_outputs(bundle: Bundle, outputs: Mapping[str, Tensor]) -> None:
    """An output that only one side has could not be compared."""
    compiled = sorted(spec.name for spec in bundle.manifest.model.outputs)
    if sorted(outputs) != compiled:
        raise InputError(
            f"the module now returns {sorted(outputs)}, but the bundle {bundle.folder} returns {compiled}",
            hint="its code has changed since the export; export it again",
        )


def _family(theta: Theta, reference: str) -> _Reference:
    settings = read_settings(theta.config)
    if reference == "transformers":
        return _Reference(*load_with_transformers(theta, settings), {})
    model = build_model(settings)
    weights = {weight.name: weight.tensor for weight in outline_family(theta).weights}
    return _Reference(model, list(model.get_submodule(settings.layers_path).children()), weights)


def _own(bundle: Bundle, theta: Theta, reference: str, allow_code: bool) -> _Reference:
    if reference == "transformers":
        hint = "leave --reference out: your own module, unsharded, is the reference"
        raise InputError("--reference transformers is for the built-in families", hint=hint)
    recorded = bundle.manifest.model.factory
    assert recorded
    source = bundle.resolve(recorded.source) if recorded.source.endswith(".py") else recorded.source
    factory = Factory(source, recorded.function, recorded.layers, ())
    model = build_own(factory, theta.config, allow_code)
    stored = bundle.manifest.weights.tensors
    weights = bind_own(model, theta, {key for key in theta if stored.keys() & theta[key].stored_keys})
    return _Reference(model, repeated_layers(model, factory), weights)


@contextmanager
def _watching(bundle: Bundle, subject: _Reference) -> Iterator[Expected]:
    """While a model runs, note those of its layers' results that some stage hands on."""
    wanted = {spec.name for stage in bundle.manifest.stages for spec in stage.results}
    seen: Expected = {}
    layers = subject.layers
    turns = {layer: [at for at, other in enumerate(layers) if other is layer] for layer in layers}

    def note(layer: nn.Module, _: Any, result: Any) -> None:
        index = turns[layer].pop(0) if turns[layer][1:] else turns[layer][0]
        for position, tensor in enumerate(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if (name := layer_result_name(index, position)) in wanted:
                seen[name] = tensor.clone().numpy()

    with torch.inference_mode(), blaming_the_model(), ExitStack() as hooks:
        hooks.enter_context(streamed(subject.model, subject.weights))
        for layer in turns:
            hooks.enter_context(layer.register_forward_hook(note))
        yield seen
