"""Building a user's own module, without its weights, and finding out what it needs."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sharding.config.types import Factory
from sharding.errors import InputError, did_you_mean
from sharding.frontends.stored_weights import bind_names
from sharding.frontends.unused import check_biases
from sharding.ir.graph import ModelGraph
from sharding.ir.outline import Outline, Weight
from sharding.ir.stage_assignment import layers_needing
from sharding.theta import Lazy, Theta
from sharding.theta.casting import FLOATS
from sharding.trace.measures import largest_values
from sharding.trace.model_code import blaming_the_model
from sharding.trace.tracer import Traceable
from sharding.trace.weights import weights_of


def build_own(factory: Factory, config: Mapping[str, Any], allow_code: bool) -> nn.Module:
    """The module with its parameters on `meta`. Buffers keep their values: no checkpoint has some of them."""
    if not allow_code:
        raise InputError(
            f"the model is built by running the code in {factory.source}",
            at=factory.at,
            hint="if you trust that code, pass --allow-code",
        )
    with blaming_the_model():
        source = _import(factory)
        build = getattr(source, factory.function, None)
        if not callable(build):
            hint = did_you_mean(factory.function, [name for name, it in vars(source).items() if callable(it)])
            raise InputError(
                f"{factory.source} has no function `{factory.function}`", at=factory.at, hint=hint
            )
        with register_module_parameter_registration_hook(_without_data):
            model = build(copy.deepcopy(dict(config)))
    if not isinstance(model, nn.Module):
        message = f"`{factory.function}` returns {type(model).__name__}, not an nn.Module"
        raise InputError(message, at=factory.at, hint="write it as `def build(config: dict) -> nn.Module`")
    return model.eval()


def _without_data(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return parameter  # a tie stays a tie
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _import(factory: Factory) -> ModuleType:
    source = factory.source
    if not isinstance(source, Path):
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            hint = "install it, or name a file beside the config: `net.py:build`"
            raise InputError(f"there is no module `{source}`", at=factory.at, hint=hint) from None
    spec = importlib.util.spec_from_file_location(f"shardc_factory_{source.stem}", source)
    if not source.is_file() or not spec or not spec.loader:
        raise InputError(
            f"there is no file {source}", at=factory.at, hint="the path is relative to the config"
        )
    # As for a script, the files beside it can be imported.
    if (folder := str(source.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source.read_bytes(), source, "exec"), vars(module))  # never a stale .pyc
    return module


def untie_stored(model: nn.Module, stored: Collection[str]) -> None:
    """As in transformers, a tied weight that is stored itself wins over the tie."""
    seen: set[Tensor] = set()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in stored and parameter in seen:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, nn.Parameter(torch.empty_like(parameter)))
        elif name in stored:
            seen.add(parameter)


def bind_own(model: nn.Module, tensors: Mapping[str, Lazy], wanted: set[str]) -> dict[str, Lazy]:
    """The stored tensors of these state-dict entries. Of tied entries, one is stored, and one is bound."""
    names: dict[int, list[str]] = {}
    state = weights_of(model)
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    groups = [group for group in names.values() if wanted.intersection(group)]
    chosen = [next((name for name in group if name in tensors), group[0]) for group in groups]
    bound = bind_names(tensors, {name: tuple(state[name].shape) for name in chosen})
    for name, weight in bound.items():
        stored = weight.dtype.name
        is_float = stored in FLOATS or weight.quantization is not None
        if not (is_float if state[name].is_floating_point() else str(state[name].dtype) == f"torch.{stored}"):
            raise InputError(
                f"`{name}` is stored as {stored}, but the module has it as {state[name].dtype}",
                hint=f"floats are stored as {', '.join(FLOATS)}, other tensors in the module's dtype",
            )
    return bound


def outline_own(traceable: Traceable, theta: Theta, keys: Mapping[str, str], traced: ModelGraph) -> Outline:
    """`keys` has the checkpoint's key for each name."""
    needed_at, state = layers_needing(traced), weights_of(traceable.module)
    bound = bind_own(traceable.module, {name: theta[key] for name, key in keys.items()}, set(traced.weights))
    bound_as = {state[name]: name for name in bound}
    in_layers = {tensor for layer in traceable.layers for tensor in (*layer.parameters(), *layer.buffers())}
    weights = []
    for name in traced.weights:
        stored, readers = bound_as[state[name]], needed_at[name]
        layer = readers[0] if state[name] in in_layers and len(readers) == 1 else None
        weights.append(Weight(name, bound[stored], (keys[stored],), readers, layer))
    check_biases((key for name, key in keys.items() if name not in state), {keys[it] for it in bound}, theta)
    return Outline(
        "custom",
        len(traced.layers),
        tuple(weights),
        unused=tuple(key for name, key in keys.items() if name not in bound),
        stored_twice=tuple(name for name in traced.weights if name in keys and name not in bound),
        minimums=traced.minimums,
        largest_values=largest_values(traced),
        settings=dict(theta.checkpoint.config_json),
    )
