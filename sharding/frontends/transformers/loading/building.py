"""The model that a checkpoint's config.json names, without weights and as transformers wrote it."""

from typing import Any

import torch
import transformers
from torch import nn

from sharding.errors import InputError
from sharding.frontends.pooling import attach_modules
from sharding.frontends.sentence_modules import read_embedder
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.settings import read_config
from sharding.theta import Theta
from sharding.trace.model_code import blaming_the_model
from sharding.trace.torch_private import children_of


def _named_class(config: Any) -> Any:
    """The class under `architectures`, or else the one that transformers has for the type."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(kind, type) and isinstance(config, getattr(kind, "config_class", None) or ()):
            return kind
    if getattr(config, "is_encoder_decoder", False) and config.model_type in library.TRANSLATING_CLASSES:
        return getattr(transformers, library.TRANSLATING_CLASSES[config.model_type])
    if config.model_type in library.IMAGE_TEXT_CLASSES and config.model_type not in library.CAUSAL_TYPES:
        return getattr(transformers, library.IMAGE_TEXT_CLASSES[config.model_type])
    return (
        transformers.AutoModelForCausalLM
        if config.model_type in library.CAUSAL_TYPES
        else transformers.AutoModel
    )


def _without_head(config: Any, kind: Any) -> Any:
    """As sentence-transformers loads a model that would generate."""
    if getattr(config, "is_encoder_decoder", False):
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), kind)
    if kind is transformers.AutoModelForCausalLM or kind.__name__ in library.GENERATING_CLASSES:
        return transformers.AutoModel
    return kind


def build_model(theta: Theta) -> Any:
    config = read_config(theta.config, theta.checkpoint.config_position)
    kind, embedder = _named_class(config), read_embedder(theta.checkpoint)
    if embedder and embedder.modules and (bare := _without_head(config, kind)) is not kind:
        kind, config.architectures = bare, None
    is_taken = kind.__name__ in library.TRANSLATING_CLASSES.values() or kind.__name__.endswith("EncoderModel")
    if getattr(config, "is_encoder_decoder", False) and not is_taken:
        raise InputError(
            f"{kind.__name__} is an encoder-decoder that does not generate from a text or a sound",
            at=theta.checkpoint.config_position("architectures"),
            hint="export its `forward` as your own module, with `model.factory`",
        )
    for part in (config, config.get_text_config()):  # whatever config.json asks for
        part.use_cache = part.output_attentions = part.output_hidden_states = part.output_router_logits = (
            False
        )
        part.return_dict = True
    with blaming_the_model():
        model = library.build_on_meta(kind, config)
        _fill_unstored(model, theta)
        if _lacks_head(model, theta):
            model = library.build_on_meta(transformers.AutoModel, config)
    if embedder:
        attach_modules(model, embedder)
    return model


def _fill_unstored(model: Any, theta: Theta) -> None:
    """Checkpoints may leave out BART's bias of the logits, which is zeros, and Marian's tables of sines."""
    made = {"final_logits_bias": lambda: torch.zeros(1, model.final_logits_bias.shape[1])} | {
        f"{path}.weight": it.create_weight
        for path, it in model.named_modules()
        if hasattr(it, "create_weight")
    }
    if names := made.keys() & model.state_dict().keys():
        for name in names - {name for _, name, _, _ in library.renamed_keys(model, theta)}:
            path, _, leaf = name.rpartition(".")
            module, tensor = model.get_submodule(path), made[name]()
            delattr(module, leaf)
            module.register_buffer(leaf, tensor, persistent=False)


def _lacks_head(model: Any, theta: Theta) -> bool:
    """An encoder that was saved without its head often keeps the old name in config.json."""
    if generates(model) or model.base_model is model:
        return False
    stored = (name for _, name, _, _ in library.renamed_keys(model, theta))
    return all(name.startswith(f"{model.base_model_prefix}.") for name in stored)


def generates(model: nn.Module) -> bool:
    return type(model).__name__ in library.GENERATING_CLASSES


def translates(model: Any) -> bool:
    """Whether its decoder attends to an encoder."""
    return generates(model) and getattr(model.config, "is_encoder_decoder", False)


def repeated_layers(model: Any) -> list[nn.Module]:
    """Those of the text model, or of an encoder-decoder's decoder."""
    if translates(model):
        return layers_in(model.get_decoder())
    part = model.get_decoder() if generates(model) else model
    layers = layers_in(part if _lists_in(part) else model)
    return layers[: getattr(model.config.get_text_config(), "num_hidden_layers", None)]


def layers_in(part: nn.Module) -> list[nn.Module]:
    """Its list with the most parameters; of a list that holds another, the outer one."""
    if not (lists := _lists_in(part)):
        raise InputError(
            f"{type(part).__name__} has no list of repeated layers",
            hint="bring your own module with `model.factory`",
        )
    return children_of(max(lists, key=lambda it: sum(parameter.numel() for parameter in it.parameters())))


def _lists_in(root: nn.Module) -> list[nn.Module]:
    return [it for it in root.modules() if isinstance(it, nn.ModuleList) and len(it)]
