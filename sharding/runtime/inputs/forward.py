"""The inputs and outputs of a model that has `forward`."""

import warnings
from collections.abc import Callable

import numpy as np

from sharding.bundle.manifest import InputSpec, Manifest, Model
from sharding.errors import InputError, did_you_mean
from sharding.runtime.device.loaded import Values
from sharding.runtime.engine.non_finite import check_results
from sharding.theta.layout import Array


def takes_text(manifest: Manifest) -> bool:
    """Whether it has a `forward` that a tokenizer can feed."""
    return manifest.model.kind == "forward" and any(it.name == "input_ids" for it in manifest.model.inputs)


def text_inputs(manifest: Manifest, encoded: Values) -> dict[str, Array]:
    """Those of a tokenizer's results that the model takes."""
    taken = {spec.name for spec in manifest.model.inputs}
    return check_inputs(manifest, {name: array for name, array in encoded.items() if name in taken})


def checked_outputs(
    model: Model, inputs: Values, results: Values, warn: Callable[[str], None]
) -> dict[str, Array]:
    """The model's outputs among the last stage's results."""
    outputs = {spec.name: results[spec.name] for spec in model.outputs}
    check_results(model, inputs, outputs, warn)
    return outputs


def check_inputs(manifest: Manifest, given: Values) -> dict[str, Array]:
    """The inputs as the modules take them. They check no bounds, so whatever does not fit is refused."""
    if manifest.model.kind != "forward":
        raise InputError(
            f"this {manifest.model.family} model is a decoder and takes no --inputs",
            hint="run it with --prompt TEXT or --tokens 1,2,3",
        )
    specs = {spec.name: spec for spec in manifest.model.inputs}
    takes = f"the model takes {', '.join(map(_signature, specs.values()))}"
    if unknown := sorted(given.keys() - specs.keys()):
        hint = did_you_mean(unknown[0], specs.keys() - given.keys()) or takes
        raise InputError(f"the model has no input `{unknown[0]}`", hint=hint)
    for name, spec in specs.items():
        if name not in given and spec.default is None:
            raise InputError(f"the input `{name}` is missing", hint=takes)

    sizes: dict[str, tuple[int, str]] = {}
    inputs = {}
    for name, array in given.items():
        _bind_sizes(specs[name], array.shape, sizes, manifest)
        inputs[name] = _convert(specs[name], array)
    for spec in (specs[name] for name in specs.keys() - given.keys()):
        shape = [sizes.get(size, (1, ""))[0] if isinstance(size, str) else size for size in spec.shape]
        inputs[spec.name] = np.full(shape, spec.default, spec.dtype)
    return inputs


def _signature(spec: InputSpec) -> str:
    return f"`{spec.name}` {spec.dtype}[{', '.join(map(str, spec.shape))}]"


def _bind_sizes(
    spec: InputSpec, shape: tuple[int, ...], sizes: dict[str, tuple[int, str]], manifest: Manifest
) -> None:
    """Check a shape. `sizes` gathers each named size, with the input that first gave it."""
    has = f"the input `{spec.name}` has shape {list(shape)}"
    pairs, limits = list(zip(spec.shape, shape, strict=False)), manifest.limits
    if len(shape) != len(spec.shape) or any(isinstance(wanted, int) and wanted != n for wanted, n in pairs):
        raise InputError(f"{has}, but the model takes {_signature(spec)}")
    for name, size in pairs:
        if isinstance(name, int):
            continue
        first, source = sizes.setdefault(name, (size, spec.name))
        if size < (least := (manifest.model.minimums or {}).get(name, 1)):
            raise InputError(f"{has}, but `{name}` must be at least {least}")
        if size != first:
            raise InputError(f"{has}, so `{name}` is {size}, but in `{source}` it is {first}")
        if size > limits.get(name, size):
            raise InputError(
                f"{has}, but the bundle's `limits.{name}` is {limits[name]}",
                hint="give less at a time, or export with a larger limit",
            )


def _convert(spec: InputSpec, array: Array) -> Array:
    if spec.below is not None and _is_whole(array.dtype):
        outside = array[(array < 0) | (array >= spec.below)]
        if outside.size:
            raise InputError(
                f"the input `{spec.name}` holds {outside[0]}, but it indexes a table of {spec.below} rows",
                hint=f"its values go from 0 to {spec.below - 1}",
            )
    wanted = np.dtype(spec.dtype)
    if array.dtype == wanted:
        return array
    if _is_whole(array.dtype) or not _is_whole(wanted):
        with warnings.catch_warnings(action="ignore"):  # an overflow shows in the comparison
            converted = array.astype(wanted)
            same_signs = np.array_equal(converted < 0, array < 0)
            if same_signs and np.array_equal(converted.astype(array.dtype), array, equal_nan=True):
                return converted
    raise InputError(
        f"the input `{spec.name}` is {array.dtype}, but the model takes {wanted}",
        hint=f"save it as {wanted}; shardc converts only whole numbers, and floats that lose no digits",
    )


def _is_whole(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"
