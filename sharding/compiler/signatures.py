"""The signatures of a stage's functions, as the manifest gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from sharding.bundle.manifest import Signature, TensorSpec
from sharding.ir.batch import CHOICE_TYPES, HIDDEN, OUTPUT_TYPES
from sharding.ir.graph import Value, dtype_name

Spec = TypeVar("Spec", bound=TensorSpec)

CHOICES = tuple(TensorSpec(name, *form) for name, form in CHOICE_TYPES.items())
_ONLY_FLAT = {"positions", "offsets", "wanted", *CHOICE_TYPES}


def spec_of(name: str, value: Value) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return TensorSpec(name, dtype_name(value.dtype), shape)


def specs_of(values: Mapping[str, Value]) -> tuple[TensorSpec, ...]:
    return tuple(spec_of(name, value) for name, value in values.items())


def with_choosing(signature: Signature) -> Signature:
    """The last stage's `step`, from the signature of a graph that ends in logits."""
    logits, *further = signature.results
    chosen = (TensorSpec(name, *form) for name, form in OUTPUT_TYPES.items())
    return Signature(
        (*signature.arguments, *CHOICES),
        (*chosen, replace(logits, shape=("kept", *logits.shape[1:])), *further),
    )


def shared_signatures(step: Signature, projected: Value) -> tuple[Signature, Signature]:
    """Those of `trunk` and `head`, from the last stage's `step`."""
    handed = spec_of("head_input", projected)
    arguments = tuple(it for it in step.arguments if it not in CHOICES)
    return Signature(arguments, (handed,)), Signature((handed, *CHOICES), step.results)


def padded_signature(flat: Signature, inputs: Iterable[TensorSpec]) -> Signature:
    """That of `prefill` and `decode`. `inputs` are all that the model's `step` takes."""
    known = {spec.name: TensorSpec(spec.name, spec.dtype, spec.shape) for spec in padded_inputs(inputs)}
    handed = [_padded(it) for it in flat.arguments if it.name not in known and it.name not in _ONLY_FLAT]
    taken = {"start", "count", *(spec.name for spec in flat.arguments)}
    if not any("length" in spec.shape for spec in handed):
        taken.add("tokens")
    results = (_padded(spec) for spec in flat.results if spec.name not in (*OUTPUT_TYPES, HIDDEN))
    return Signature((*(spec for name, spec in known.items() if name in taken), *handed), tuple(results))


def padded_inputs(inputs: Iterable[Spec]) -> tuple[Spec, ...]:
    return tuple(_padded(spec) for spec in inputs if spec.name not in _ONLY_FLAT)


def _padded(spec: Spec) -> Spec:
    if spec.name in ("total", "logits"):
        return replace(spec, shape=("batch", *spec.shape[1:]))
    shape = list(spec.shape)
    if shape.count("step") == 1 and all(
        isinstance(it, int) or "step" not in it or it == "step" for it in shape
    ):
        at = shape.index("step")
        first = at - 1 if shape[at - 1 : at] == [1] else at
        return replace(spec, shape=(*shape[:first], "batch", "length", *shape[at + 1 :]))
    return replace(
        spec, shape=tuple(it if isinstance(it, int) else it.replace("step", "(batch*length)") for it in shape)
    )
