"""From settings to the torch module."""

from importlib import import_module

from torch import nn

from sharding.models.settings import Settings


def build_model(settings: Settings) -> nn.Module:
    """The single-device model, with its parameters on `meta`."""
    model: nn.Module = import_module(f"sharding.models.{settings.architecture}").Model(settings)
    return model.eval()
