"""An outline under `quantize`: which weights get which format, and each as a view of its quantized keys."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from sharding.config.types import FormatRule, Quantize, Rule
from sharding.errors import InputError
from sharding.frontends.uses import Use, common
from sharding.ir.outline import Outline, Weight
from sharding.plan.matching import generalise, match_overrides
from sharding.theta import Dense, Theta
from sharding.theta.deriving import quantized_view, with_quantized
from sharding.theta.quantizing import Format, QuantizeRecipe

GROUPS = {"int4": 32, "int8": 64, "fp8": 0}  # by default; 0 is a scale for each output
_LEAST_SIDE = 16
_NARROW = 32  # a matrix with so many times more inputs than outputs is a gate, and saves few bytes
# They choose or weigh what other weights compute, so their errors count many times.
_SENSITIVE = re.compile(r"(^|\.)(gate|router|indexer|dt_proj|x_proj|in_proj_(a|b|ba))(\.|$)")
_VALUES = re.compile(r"\.v_proj\.weight$")
_POSITIONS = re.compile(r"wpe|position|pos_emb|token_type|relative_att|rel_embeddings")


def chosen_recipes(
    outline: Outline, uses: Mapping[str, Use], quantize: Quantize, theta: Theta
) -> dict[str, QuantizeRecipe]:
    """By key. Weights that share a key, as tied ones do, share its format."""
    if theta.checkpoint.schemes:
        raise InputError(
            f"{theta.checkpoint.location} is stored quantized already",
            at=quantize.at,
            hint="remove `quantize`, or give the unquantized model as the weights",
        )
    sharing: dict[str, list[Weight]] = defaultdict(list)
    for weight in outline.weights:
        sharing[min(weight.keys)].append(weight)
    ruled, by_name = _ruled(outline, uses, quantize.rules), {it.name: it for it in outline.weights}
    recipes: dict[str, QuantizeRecipe] = {}
    for weights in (own for own in sharing.values() if all(it.name in uses for it in own)):
        use = common({uses[it.name] for it in weights})
        rule = max((ruled[it.name] for it in weights if it.name in ruled), default=None)
        format = _default(outline, weights, use, quantize) if rule is None else quantize.rules[rule].format
        gain = by_name[use.gain] if use.gain else None
        for recipe in _candidates(format, quantize.group, use, gain, theta):
            if all(_can_take(it, recipe) for it in weights):
                recipes |= dict.fromkeys((key for it in weights for key in it.keys), recipe)
                break
    if not recipes:
        hint = "small and sensitive weights stay as they are, unless `quantize.rules` names them"
        raise InputError("`quantize` leaves every weight of this model as it is", at=quantize.at, hint=hint)
    return recipes


def quantized_outline(outline: Outline, theta: Theta, recipes: Mapping[str, QuantizeRecipe]) -> Outline:
    wholes = with_quantized(theta, recipes).quantized
    weights = tuple(
        replace(it, tensor=quantized_view(cast(Dense, it.tensor), wholes)) if it.keys[0] in wholes else it
        for it in outline.weights
    )
    return replace(outline, weights=weights)


def _ruled(outline: Outline, uses: Mapping[str, Use], rules: Sequence[FormatRule]) -> dict[str, int]:
    """The number of the last rule that matches each weight."""
    ruled: dict[str, int] = {}
    for number, rule in enumerate(rules):
        matched = match_overrides(outline, [Rule(rule.pattern, None, at=rule.at)])
        if rule.format and uses.keys().isdisjoint(matched):
            raise InputError(
                f"`{rule.pattern}` matches only weights that cannot be quantized, such as "
                f"`{generalise(next(iter(matched)))}`",
                at=rule.at,
                hint="those of matmuls and embeddings can be",
            )
        ruled |= dict.fromkeys(matched, number)
    return ruled


def _default(outline: Outline, weights: Sequence[Weight], use: Use, quantize: Quantize) -> str | None:
    weight = weights[0]
    outputs, inputs = weight.tensor.shape[:-3:-1] if use.inputs_first else weight.tensor.shape[-2:]
    is_tower = outline.encoder and outline.encoder.takes == "image" and outline.is_encoders(weight)
    is_small = min(outputs, inputs) < _LEAST_SIDE or outputs * _NARROW <= inputs
    if is_small or is_tower or use.kind == "router" or _SENSITIVE.search(weight.name):
        return None
    if use.kind == "table" and (_POSITIONS.search(weight.name) or weight.name.endswith("bias")):
        return None
    is_at_an_end = use.kind == "table" or weight.layer is None
    # The values of grouped attention are a few percent of a layer, and a third of the loss at 4 bits.
    is_shared_value = bool(_VALUES.search(weight.name)) and 2 * outputs <= inputs
    return "int8" if quantize.format == "int4" and (is_at_an_end or is_shared_value) else quantize.format


def _candidates(
    format: str | None, group: int | None, use: Use, gain: Weight | None, theta: Theta
) -> Iterator[QuantizeRecipe]:
    """A weight whose shape does not suit 4 bits gets 8."""
    formats: list[Format] = ["int4", "int8"] if format == "int4" else [cast(Format, format)] if format else []
    for own in formats:
        recipe = QuantizeRecipe(own, group or GROUPS[own], use.inputs_first)
        if own == "int4" and gain and theta[gain.keys[0]].shape == gain.tensor.shape:
            recipe = replace(recipe, gain=gain.keys[0], gain_offset=use.gain_offset)
        yield recipe


def _can_take(weight: Weight, recipe: QuantizeRecipe) -> bool:
    """A weight that is cut out of a stored tensor, or joined of several, has to be so between words."""
    tensor = weight.tensor
    if not isinstance(tensor, Dense) or tensor.dtype.kind in "iub":
        return False
    outputs, inputs = (-1, -2) if recipe.transposed else (-2, -1)
    rows = 8 if recipe.format == "int4" else 1
    for at, tile in tensor.tiles():
        piece, stored = tile.as_piece(at), getattr(tile.storage, "shape", ())
        (start, stop), size = piece.ranges[outputs], stored[outputs]
        is_aligned = not (start % rows or at[outputs] % rows or (stop % rows and stop != size))
        if not (is_aligned and stored[inputs] == tile.shape[inputs] == tensor.shape[inputs]):
            return False
    return True
