"""The model that a checkpoint's config.json names, without weights and as transformers wrote it."""

from typing import Any

import transformers
from torch import nn

from sharding.errors import InputError
from sharding.frontends.transformers import library
from sharding.frontends.transformers.settings import read_config
from sharding.theta import Theta
from sharding.trace.model_code import blaming_the_model
from sharding.trace.torch_private import children_of


def _named_class(config: Any) -> Any:
    """The class under `architectures`, or else the one that transformers has for the type."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(kind, type) and isinstance(config, getattr(kind, "config_class", None) or ()):
            return kind
    return (
        transformers.AutoModelForCausalLM
        if config.model_type in library.CAUSAL_TYPES
        else transformers.AutoModel
    )


def build_model(theta: Theta) -> Any:
    config = read_config(theta.config, theta.checkpoint.config_position)
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(
            f"`{config.model_type}` is an encoder-decoder, and shardc takes one stack of layers",
            at=theta.checkpoint.config_position("model_type"),
            hint="export its `forward` as your own module, with `model.factory`",
        )
    for part in (config, config.get_text_config()):  # whatever config.json asks for
        part.use_cache = part.output_attentions = part.output_hidden_states = part.output_router_logits = (
            False
        )
        part.return_dict = True
    with blaming_the_model():
        model = library.build_on_meta(_named_class(config), config)
        return library.build_on_meta(transformers.AutoModel, config) if _lacks_head(model, theta) else model


def _lacks_head(model: Any, theta: Theta) -> bool:
    """An encoder that was saved without its head often keeps the old name in config.json."""
    if generates(model) or model.base_model is model:
        return False
    stored = (name for _, name, _, _ in library.renamed_keys(model, theta))
    return all(name.startswith(f"{model.base_model_prefix}.") for name in stored)


def generates(model: nn.Module) -> bool:
    return type(model).__name__ in library.GENERATING_CLASSES


def repeated_layers(model: Any) -> list[nn.Module]:
    """The text model's list with the most parameters; of a list that holds another, the outer one."""
    lists = _lists_in(model.get_decoder() if generates(model) else model) or _lists_in(model)
    if not lists:
        raise InputError(
            f"{type(model).__name__} has no list of repeated layers",
            hint="bring your own module with `model.factory`",
        )
    layers = children_of(max(lists, key=lambda it: sum(parameter.numel() for parameter in it.parameters())))
    return layers[: getattr(model.config.get_text_config(), "num_hidden_layers", None)]


def _lists_in(root: nn.Module) -> list[nn.Module]:
    return [it for it in root.modules() if isinstance(it, nn.ModuleList) and len(it)]
