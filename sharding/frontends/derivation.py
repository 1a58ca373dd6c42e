"""A config's `adapter` at export, and a bundle's recipes over the checkpoint at hand."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Weights
from sharding.bundle.repeats import for_any_layer, in_layer_of
from sharding.bundle.weights import describe_weights
from sharding.errors import InputError
from sharding.frontends.protocol import FrontEnd
from sharding.theta import Theta
from sharding.theta.adapter import Adapter
from sharding.theta.adapter_targets import Held
from sharding.theta.adapting import changes_of
from sharding.theta.deriving import with_changes, with_dtypes
from sharding.theta.merging import Change
from sharding.theta.quantizing import QuantizeRecipe
from sharding.theta.source import HUB_PREFIX


def with_own_adapter(front_end: FrontEnd) -> FrontEnd:
    """A tied pair of weights that the adapter makes differ becomes two, which may change the outline."""
    config, theta = front_end.config, front_end.theta
    if config.adapter_location is None:
        return front_end
    weights, held = describe_weights(theta, front_end.outline, None), front_end.held()
    try:
        adapter = Adapter(config.adapter_location)
        changes = changes_of(adapter, theta, held, weights.ties)
        untied = {name: key for name, key in weights.ties.items() if _differ(changes, name, key)}
        merged = _merged(theta, adapter, changes, weights, untied)
    except InputError as error:
        error.at = error.at or config.adapter_at
        raise
    if not untied:
        front_end.theta = merged
        return front_end
    return type(front_end)(config, merged, front_end.allow_code, front_end.use_cache)


def as_compiled(bundle: Bundle, theta: Theta) -> Theta:
    """The checkpoint with the bundle's adapter merged, and in the dtypes that its modules read."""
    weights = bundle.manifest.weights
    untied = {
        name: key
        for name, key in (weights.untied or {}).items()
        if name not in theta.stored and key in theta.stored
    }
    if (adapter := _adapter_of(bundle)) is None:
        theta = with_changes(theta, None, {}, untied)
    else:
        held = {
            key: replace(it.held, name=it.held.name and in_layer_of(key, it.held.name))
            for key, it in weights.tensors.items()
            if it.held
        }
        ties = {name: key for name, key in weights.ties.items() if key in theta.stored}
        changes = changes_of(adapter, theta, held, ties | untied)
        for name, key in ties.items():
            if _differ(changes, name, key):
                raise InputError(
                    f"the adapter {adapter.location} makes `{name}` differ from `{key}`, "
                    f"but the bundle {bundle.folder} holds them as one tied weight",
                    hint="name it as `adapter` in the config and export again, which unties them",
                )
        theta = _merged(theta, adapter, changes, weights, untied)
    return with_dtypes(theta, {key: np.dtype(it.dtype) for key, it in weights.tensors.items()})


def recorded_recipes(weights: Weights) -> dict[str, QuantizeRecipe]:
    return {
        key: replace(it.recipe, gain=it.recipe.gain and in_layer_of(key, it.recipe.gain))
        for key, it in weights.tensors.items()
        if it.recipe
    }


def with_held(weights: Weights, held: Mapping[str, Held]) -> Weights:
    """So that a host without the model's code can find the weights of any adapter."""

    def described(key: str) -> Held | None:
        own = held.get(key)
        return own and replace(own, name=own.name and for_any_layer(key, own.name))

    return replace(
        weights, tensors={key: replace(it, held=described(key)) for key, it in weights.tensors.items()}
    )


def _adapter_of(bundle: Bundle) -> Adapter | None:
    location = bundle.manifest.weights.adapter
    if bundle.adapter is not None or location is None:
        return None if bundle.adapter is None else Adapter(bundle.adapter)
    if location.startswith(HUB_PREFIX):
        return Adapter(location)
    if not (path := bundle.resolve(location)).exists():
        hint = "give its place with --adapter"
        raise InputError(f"the adapter of the bundle {bundle.folder} is no longer at {path}", hint=hint)
    return Adapter(path)


def _differ(changes: Mapping[str, Change], name: str, key: str) -> bool:
    return changes.get(name) != changes.get(key)


def _merged(
    theta: Theta, adapter: Adapter, changes: Mapping[str, Change], weights: Weights, untied: Mapping[str, str]
) -> Theta:
    read = {key: it for key, it in changes.items() if key in weights.tensors or key in untied}
    unread = sorted(changes.keys() - read.keys() - weights.ties.keys())
    left_out = f"weights that the model leaves out, such as `{unread[0] if unread else ''}`"
    if not read:
        raise InputError(
            f"the adapter {adapter.location} changes only {left_out}",
            hint="for a vision tower, export with `inputs: [text, image]`",
        )
    if unread:
        theta.checkpoint.warnings += (f"the adapter also changes {len(unread):,} {left_out}",)
    return with_changes(theta, adapter, read, untied)
