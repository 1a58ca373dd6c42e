"""A checkpoint run by transformers' own code, with none of shardc's stand-ins."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from sharding.config import Config
from sharding.errors import ShardcError
from sharding.frontends.pooling import attach_modules
from sharding.frontends.protocol import Readable, Reference
from sharding.frontends.sentence_modules import read_embedder
from sharding.frontends.transformers.adapted import part_of
from sharding.frontends.transformers.encoders import traceable_encoder
from sharding.frontends.transformers.loading.building import build_model, generates, repeated_layers
from sharding.frontends.transformers.loading.conversion import Recipes, find_recipes
from sharding.frontends.transformers.loading.recipes import Converted, Recipe
from sharding.frontends.transformers.prediction import Prediction
from sharding.ir.batch import PREVIOUS
from sharding.ir.functions import DRAFT, ENCODE
from sharding.theta import Theta
from sharding.theta.derived import DerivedStorage
from sharding.trace.tracer import Traceable

_PLAIN = {"decoder": transformers.AutoModelForCausalLM, "encoder": transformers.AutoModel}


def streamed_reference(theta: Theta, config: Config) -> Reference:
    """Its weights are read by shardc, each as it is needed."""
    model = build_model(theta)
    return _reference(model, theta, config, _converted(find_recipes(model, theta), theta))


def _converted(recipes: Recipes, theta: Theta) -> dict[str, Converted]:
    return {name: Converted(it, theta) for name, it in recipes.items() if isinstance(it, Recipe)}


def pretrained_reference(
    theta: Theta, config: Config, plain: Literal["decoder", "encoder"] | None = None
) -> Reference:
    """Loaded whole, in float32. A `plain` one has no other head, whatever config.json names."""
    location, kind = theta.checkpoint.location, _PLAIN[plain] if plain else type(build_model(theta))
    theta.checkpoint.fetch(theta.checkpoint.storages)
    settings = theta.checkpoint.file("config.json")
    assert settings
    # Only the eager attention applies soft caps.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
    try:
        model = kind.from_pretrained(settings.parent, dtype=torch.float32, use_safetensors=True, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ShardcError(
            f"transformers cannot load {location}: {cause}", hint="leave --reference out"
        ) from None
    if plain:
        model.pooler = None
    # Derived weights are nowhere to be loaded from, so those are still read by shardc.
    derived = {key for key, it in theta.stored.items() if isinstance(it.storage, DerivedStorage)}
    converted = _converted(find_recipes(model, theta), theta) if derived else {}
    weights: dict[str, Readable] = {name: it for name, it in converted.items() if derived & {*it.recipe.keys}}
    if embedder := read_embedder(theta.checkpoint):
        attach_modules(model, embedder)
        weights |= {key: theta[key] for key in embedder.shapes}
    return _reference(model.eval(), theta, config, weights)


def _reference(model: Any, theta: Theta, config: Config, weights: Mapping[str, Readable]) -> Reference:
    if not generates(model):
        return Reference(traceable_encoder(model, theta), weights)
    part = part_of(model, config)

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        arguments = part.as_arguments(given) if part else {"input_ids": given["tokens"][None].long()}
        logits = model(**arguments, use_cache=False).logits
        return {"logits": logits[0, given["wanted"].long()]}

    layers = [*(part.layers if part else ()), *repeated_layers(model)]
    programs = {ENCODE: Traceable(model, layers, (), {}, part.unchanged_results)} if part else {}
    if config.drafts:
        prediction = Prediction(model, theta, config)
        weights = {**weights, **_converted(prediction.recipes, theta)}

        def draft(given: dict[str, Tensor]) -> dict[str, Tensor]:
            return prediction.results(
                given["tokens"], given["positions"][None].long(), given[PREVIOUS], lambda it: it[0]
            )

        programs[DRAFT] = Traceable(model, layers, (), {}, draft)
    return Reference(Traceable(model, layers, (), {}, call, programs=programs), weights)
