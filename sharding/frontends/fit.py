"""A bundle's checkpoint, and whether it still is the model that was compiled."""

from collections.abc import Iterator, Mapping
from itertools import chain

from sharding.bundle import Bundle
from sharding.bundle.manifest import Stored
from sharding.bundle.weights import describe_stored
from sharding.errors import InputError
from sharding.frontends import front_end_named
from sharding.frontends.derivation import as_compiled, recorded_recipes
from sharding.frontends.sentence_modules import module_differences
from sharding.theta import Theta, load_theta
from sharding.theta.deriving import with_quantized
from sharding.theta.source import HUB_PREFIX

_EXPORT_AGAIN = "a bundle runs fine-tunes of the model that it was exported from; export any other model anew"


def open_weights(bundle: Bundle, override: str | None) -> Theta:
    """The bundle's checkpoint, or `override`, once it is known to be of the model that was compiled."""
    theta = as_compiled(bundle, load_theta(override) if override is not None else _load_recorded(bundle))
    manifest = bundle.manifest
    differences = chain(
        _tensor_differences(manifest.weights.tensors, describe_stored(theta)),
        front_end_named(manifest.model.front_end).differences(manifest, theta),
        module_differences(manifest, theta),
    )
    if difference := next(differences, None):
        raise InputError(
            f"{theta.checkpoint.location} does not fit the bundle {bundle.folder}: {difference}",
            hint=_EXPORT_AGAIN,
        )
    if theta.adapter and theta.adapter.is_untrained():
        theta.checkpoint.warnings += (
            f"the adapter {theta.adapter.location} is all zeros, so it changes nothing",
        )
    return with_quantized(theta, recorded_recipes(manifest.weights))


def weights_unless_packed(bundle: Bundle, override: str | None) -> Theta | None:
    """None where the bundle's own archives are to be used."""
    return (
        None
        if bundle.packed and override is None and bundle.adapter is None
        else open_weights(bundle, override)
    )


def _load_recorded(bundle: Bundle) -> Theta:
    location, hint = bundle.manifest.weights.location, "give its place with --weights"
    if location is None:
        raise InputError(f"the bundle {bundle.folder} names no checkpoint", hint=hint)
    if location.startswith(HUB_PREFIX):
        return load_theta(location)
    path = bundle.resolve(location)
    if not path.exists():
        raise InputError(f"the checkpoint of the bundle {bundle.folder} is no longer at {path}", hint=hint)
    return load_theta(path)


def _tensor_differences(compiled: Mapping[str, Stored], stored: Mapping[str, Stored]) -> Iterator[str]:
    for key, wanted in compiled.items():
        found = stored.get(key)
        if found is None:
            yield f"it has no tensor `{key}`"
        elif found.shape != wanted.shape:
            yield f"`{key}` has shape {list(found.shape)}, but had {list(wanted.shape)}"
        elif found.dtype != wanted.dtype:
            yield f"`{key}` is {found.dtype}, but was {wanted.dtype}"
        elif found.quantization != wanted.quantization:
            yield f"`{key}` has quantization {found.quantization}, but had {wanted.quantization}"
