"""From settings to the torch module."""

from collections.abc import Mapping
from importlib import import_module

from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.frontends.builtin.settings import Settings
from sharding.frontends.decoders import UNLIMITED, traceable_decoder
from sharding.ir.batch import Batch
from sharding.ir.outline import State
from sharding.trace.tracer import Traceable


def build_model(settings: Settings) -> nn.Module:
    """The single-device model, with its parameters on `meta`."""
    model: nn.Module = import_module(f"sharding.frontends.builtin.{settings.architecture}").Model(settings)
    return model.eval()


def traceable_family(settings: Settings, states: tuple[State, ...]) -> Traceable:
    model = build_model(settings)
    layers = list(model.get_submodule(settings.layers_path).children())
    if settings.kind == "encoder":
        names = ("input_ids", "attention_mask", "token_type_ids")
        inputs = tuple(InputSpec(name, ("batch", "context"), "int32") for name in names)
        limits = {"batch": UNLIMITED, "context": settings.max_context}
        return Traceable(model, layers, inputs, limits, lambda given: model(**given))

    keeps_windows = any(state.keeps_window for state in states)

    def results_of(batch: Batch[Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"logits": model(batch, [given[state.name] for state in states])[0]}

    return traceable_decoder(
        model, layers, states, results_of, refills=bool(settings.refill_at), keeps_windows=keeps_windows
    )
