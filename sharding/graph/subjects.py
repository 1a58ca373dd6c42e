"""Built-in families and users' own modules, as things to trace."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sharding.config.types import Factory, InputSpec
from sharding.errors import InputError, did_you_mean
from sharding.graph.sites import refusal
from sharding.graph.trace import Subject
from sharding.models.build import build_model
from sharding.models.paging import PAGE_SIZE
from sharding.models.settings import Settings
from sharding.plan.outline import Outline

# A family's code holds for every size, so `limits` are no part of its modules.
_UNLIMITED = 2**20


def family_subject(settings: Settings, outline: Outline) -> Subject:
    model = build_model(settings)
    layers = list(model.get_submodule(settings.layers_path).children())
    if settings.kind == "encoder":
        names = ("input_ids", "attention_mask", "token_type_ids")
        inputs = tuple(InputSpec(name, ("batch", "context"), "int32") for name in names)
        limits = {"batch": _UNLIMITED, "context": settings.max_context}
        return Subject(model, layers, inputs, limits, lambda given: model(**given))

    rows = ["start", "count", *(["total"] if settings.refill_at else [])]
    step = (
        InputSpec("tokens", ("batch", "length"), "int32"),
        *(InputSpec(name, ("batch",), "int32") for name in rows),
        InputSpec("page_table", ("batch", "table"), "int32"),
    )
    caches = [InputSpec(it.name, ("pages", 2, it.heads, PAGE_SIZE, it.head_dim), "") for it in outline.caches]

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, _ = model(
            **{it.name: given[it.name] for it in step}, caches=[given[it.name] for it in caches]
        )
        return {"logits": logits}

    limits = dict.fromkeys(["batch", "length", "table", "pages"], _UNLIMITED)
    held = tuple(spec.name for spec in caches)
    return Subject(model, layers, (*step, *caches), limits, call, (*rows, "page_table", *held), held)


def own_subject(model: nn.Module, factory: Factory, limits: Mapping[str, int]) -> Subject:
    named = {size: limits[size] for spec in factory.inputs for size in spec.shape if isinstance(size, str)}
    return Subject(
        model, repeated_layers(model, factory), factory.inputs, named, lambda it: run_own(model, it)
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
        path: list(module._modules.values())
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
    return [layer for layer in lists[factory.layers] if layer is not None]
