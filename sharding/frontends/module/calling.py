"""How a user's own module is called, and what its results are named."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sharding.config.types import Factory
from sharding.errors import InputError, did_you_mean
from sharding.ir.source_location import refusal
from sharding.trace.torch_private import children_of
from sharding.trace.tracer import Traceable


def traceable_module(model: nn.Module, factory: Factory, limits: Mapping[str, int]) -> Traceable:
    named = {size: limits[size] for spec in factory.inputs for size in spec.shape if isinstance(size, str)}
    return Traceable(
        model,
        repeated_layers(model, factory),
        factory.inputs,
        named,
        lambda it: run_own(model, it),
        minimums=factory.minimums,
    )


def run_own(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor is named `output`; a dict keeps its keys; a sequence is numbered. Floats are float32."""
    results = dict(_named_tensors(model(**inputs), ""))
    if not results:
        raise refusal("its `forward` returns no tensor", None, "return a tensor, or a dict of tensors")
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in results.items()
    }


def _named_tensors(result: Any, name: str) -> list[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        return [(name or "output", result)]
    if isinstance(result, Mapping) or hasattr(result, "_asdict") or hasattr(result, "__dataclass_fields__"):
        fields = result if isinstance(result, Mapping) else getattr(result, "_asdict", lambda: vars(result))()
        parts = [(f"{name}.{key}" if name else str(key), part) for key, part in fields.items()]
    elif isinstance(result, list | tuple):
        parts = [(f"{name or 'output'}.{at}", part) for at, part in enumerate(result)]
    else:
        parts = []
    return [named for path, part in parts for named in _named_tensors(part, path)]


def repeated_layers(model: nn.Module, factory: Factory) -> list[nn.Module]:
    lists = {
        path: children_of(module)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) and len(module)
    }
    if factory.layers not in lists:
        longest = max(lists, key=lambda path: len(lists[path]), default=None)
        fallback = f"its longest is `{longest}`" if longest else "keep the layers in an nn.ModuleList"
        raise InputError(
            f"{type(model).__name__} has no list of layers at `{factory.layers}`",
            at=factory.layers_at,
            hint=did_you_mean(factory.layers, lists) or fallback,
        )
    return lists[factory.layers]
