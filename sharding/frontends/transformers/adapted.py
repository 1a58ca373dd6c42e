"""transformers' model with shardc's attention, experts and recurrences in it, ready to be traced."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import transformers
from torch import Tensor, nn

from sharding.config import Config
from sharding.errors import InputError
from sharding.frontends.decoders import traceable_decoder, wanted_rows
from sharding.frontends.transformers.encoders import traceable_encoder
from sharding.frontends.transformers.layers import indexed, quirks, recurrent, rotary
from sharding.frontends.transformers.layers.attention import (
    KeepsAllTokens,
    KeepsLatent,
    attend,
    describe_mask,
)
from sharding.frontends.transformers.layers.experts import hold_as_stored, mix_experts
from sharding.frontends.transformers.layers.step import SourcePages, Step
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.building import (
    build_model,
    generates,
    repeated_layers,
    translates,
)
from sharding.frontends.transformers.loading.conversion import Recipes, find_recipes
from sharding.frontends.transformers.loading.recipes import Recipe
from sharding.frontends.transformers.multimodal.parts import CrossAttended, Part, PositionsByRow
from sharding.frontends.transformers.multimodal.towers import tower_of
from sharding.frontends.transformers.prediction import Prediction
from sharding.ir.batch import Batch
from sharding.ir.encoder import Encoder
from sharding.ir.functions import DRAFT, ENCODE
from sharding.ir.outline import Caching
from sharding.theta import Theta
from sharding.trace.layer_number import LayerNumber
from sharding.trace.model_code import blaming_the_model
from sharding.trace.tracer import Traceable

_NAME = "shardc"
_LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_number")

transformers.AttentionInterface.register(_NAME, attend)
transformers.AttentionMaskInterface.register(_NAME, describe_mask)
library.ALL_EXPERTS_FUNCTIONS.register(_NAME, mix_experts)


@dataclass(frozen=True)
class Adapted:
    model: Any
    traceable: Traceable
    recipes: Recipes
    refill_at: int | None = None
    encoder: Encoder | None = None


def part_of(model: Any, config: Config) -> Part | None:
    if config.takes_images:
        return tower_of(model, config.inputs_at)
    return CrossAttended(model) if translates(model) else None


def adapt(theta: Theta, config: Config, caching: Caching) -> Adapted:
    model = build_model(theta)
    part = part_of(model, config)
    recipes, decodes = find_recipes(model, theta), generates(model)
    if prediction := Prediction(model, theta, config) if config.drafts else None:
        recipes |= prediction.recipes
    library.use_implementation(model, _NAME, for_attention=decodes)
    library.share_kernel_wrappers(model)
    with blaming_the_model():
        refill_at = _adapt_decoder(model) if decodes else None
    for path, module in model.named_modules():
        if hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
            hold_as_stored(module, path, recipes)
        for name in (it for it in _LAYER_NUMBERS if type(vars(module).get(it)) is int):
            setattr(module, name, LayerNumber(getattr(module, name)))
    for name, recipe in recipes.items():
        path, _, leaf = name.rpartition(".")
        if isinstance(recipe, Recipe) and recipe.transposed:
            _hold_transposed(model.get_submodule(path), leaf)
        if isinstance(recipe, Recipe) and recipe.paired_heads:
            _hold_paired(model.get_submodule(path), recipe.paired_heads)
    traceable = (
        _decoder(model, part, prediction, refill_at, caching) if decodes else traceable_encoder(model, theta)
    )
    return Adapted(
        model, replace(traceable, drops_unread=True), recipes, refill_at, part.encoder if part else None
    )


@cache
def _subclass(mixin: Any, kind: Any) -> type:
    """A class, and not methods of each module's own, so that equal layers still look equal."""
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def _mix_in(module: object, mixin: Any) -> None:
    kind: Any = type(module)
    module.__class__ = _subclass(mixin, kind)


class _HoldsTransposed(nn.Module):
    """Some parameters lie as the checkpoint has them, and are turned as they are read."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return found.mT if isinstance(found, Tensor) and name in vars(self)["transposed"] else found


def _hold_transposed(module: nn.Module, name: str) -> None:
    setattr(module, name, nn.Parameter(getattr(module, name).mT, requires_grad=False))
    vars(module)["transposed"] = (*vars(module).get("transposed", ()), name)
    if not isinstance(module, _HoldsTransposed):
        _mix_in(module, _HoldsTransposed)


class _HoldsPaired(nn.Linear):
    """Its rows lie in rotary pairs, as the checkpoint has them, so its result is reordered instead."""

    paired_heads: int

    def forward(self, input: Tensor) -> Tensor:
        pairs = super().forward(input).unflatten(-1, (self.paired_heads, -1, 2))
        halves: Tensor = pairs.transpose(-1, -2).flatten(-3)
        return halves


def _hold_paired(module: nn.Module, heads: int) -> None:
    vars(module)["paired_heads"] = heads
    if not isinstance(module, _HoldsPaired):
        _mix_in(module, _HoldsPaired)


def _adapt_decoder(model: Any) -> int | None:
    """Gives the length at which a row's rotary frequencies change, if they do."""
    switches: set[int] = set()
    positions = getattr(model.get_decoder(), "embed_positions", None) if translates(model) else None
    if positions and "position_ids" in inspect.signature(positions.forward).parameters:
        _mix_in(positions, PositionsByRow)
    for module in list(model.modules()):
        kind = type(module)
        if quirk := quirks.QUIRKS.get(f"{kind.__module__.rpartition('.modeling_')[2]}.{kind.__name__}"):
            _mix_in(module, quirk)
            module.adapt(model.config.get_text_config())
        for mixin in (it for it in (KeepsLatent, KeepsAllTokens, indexed.KeepsIndex) if it.fits(module)):
            _mix_in(module, mixin)
        if any(rotary.scaled_by_length(module)):
            _mix_in(module, rotary.ByRow)
            module.fix_frequencies()
            switches.update(limit for limit, _ in module.long_frequencies.values())
    if len(switches) > 1:
        message = f"its rotary embeddings change their frequencies at several lengths: {sorted(switches)}"
        raise InputError(message, hint="shardc takes one `original_max_position_embeddings`")
    return min(switches, default=None)


def _decoder(
    model: Any, part: Part | None, prediction: Prediction | None, refill_at: int | None, caching: Caching
) -> Traceable:
    functions = {
        **recurrent.STAND_INS,
        **indexed.STAND_INS,
        **quirks.FUNCTIONS.get(model.config.get_text_config().model_type, {}),
    }
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()

    def results_of(batch: Batch[Tensor], _: object) -> dict[str, Tensor]:
        source = None
        if batch.source_count is not None and batch.source_table is not None:
            source = SourcePages(batch.source_count, batch.source_table)
        whole_images = part.whole_images if part else "never"
        step = Step(batch, embedding.weight.dtype, caching.dtype, whole_images, source)
        narrowed, further = [], dict[str, Tensor]()

        def only_the_wanted(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            narrowed.append(True)
            return (wanted_rows(arguments[0], batch)[None], *arguments[1:])

        plain = nullcontext({"input_ids": batch.tokens[None].long(), "position_ids": step.positions()})
        with (
            step.current(),
            library.functions_replaced(model, functions),
            (head or nn.Identity()).register_forward_pre_hook(only_the_wanted),
            part.decoding(batch) if part else plain as arguments,
            prediction.taking_hidden(further) if prediction else nullcontext(),
        ):
            logits: Tensor = model(**arguments, use_cache=False).logits
        return {
            "logits": (logits.flatten(0, 1) if narrowed else wanted_rows(logits, batch)).float(),
            **further,
        }

    before = part.layers if part else ()
    layers = [*before, *repeated_layers(model)]
    traceable = traceable_decoder(
        model,
        layers,
        (),
        results_of,
        refills=bool(refill_at),
        has_slots=True,
        keeps_windows=caching.keeps_windows,
        further=part.decoder_inputs if part else (),
    )
    programs = {ENCODE: part.traceable(layers)} if part else {}
    if prediction:
        programs[DRAFT] = prediction.traceable(layers, caching, functions, bool(refill_at))
    return replace(traceable, span=range(len(before), len(layers)), programs=programs)
