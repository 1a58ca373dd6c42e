"""Where in a checkpoint each weight of a model is, by transformers' own mapping of keys."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor, nn

from sharding.errors import InputError
from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.recipes import Recipe
from sharding.theta import Theta

Recipes = dict[str, Recipe | InputError]  # an error counts only if the weight turns out to be read


def find_recipes(model: Any, theta: Theta) -> Recipes:
    """Tied weights are untied. One that is not stored reads its partner's tensor."""
    recipes, state = recipes_of(model, theta, library.renamed_keys(model, theta)), model.state_dict()
    ties = model.all_tied_weights_keys
    for name, partner in [*((second, first) for first, second in ties.items()), *ties.items()]:
        if name not in recipes and partner in recipes:
            recipes[name] = recipes[partner]
    for first in ties:
        path, _, leaf = first.rpartition(".")
        setattr(model.get_submodule(path), leaf, nn.Parameter(state[first].clone(), requires_grad=False))
    return recipes


def recipes_of(model: Any, theta: Theta, renamed: Iterable[tuple[str, str, Any, int]]) -> Recipes:
    found: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    converters, state = {}, model.state_dict()
    for key, name, converter, place in renamed:
        found[name][place].append(key)
        converters[name] = converter
    recipes: Recipes = {}
    for name, by_place in found.items():
        sections = tuple(tuple(by_place[place]) for place in sorted(by_place))
        for target, recipe in _converted(name, sections, converters[name], state, theta):
            heads = _paired_heads(model, target, converters[name])
            recipes[target] = replace(recipe, paired_heads=heads) if isinstance(recipe, Recipe) else recipe
    return recipes


def _unpairs(operation: Any) -> bool:
    return type(operation).__name__ == "PermuteForRope" and not operation.inverse


def _paired_heads(model: Any, name: str, converter: Any) -> int:
    if not converter or not _unpairs(last := converter.operations[-1]):
        return 0
    if last.permute_layer_names is not None and not any(it in name for it in last.permute_layer_names):
        return 0
    return int(getattr(model.config, last.subconfig_key or "", model.config).num_attention_heads)


def _converted(
    name: str, sections: tuple[tuple[str, ...], ...], converter: Any, state: dict[str, Tensor], theta: Theta
) -> Iterator[tuple[str, Recipe | InputError]]:
    operations = converter.operations if converter else []
    if operations and _unpairs(operations[-1]):
        operations = operations[:-1]
    kinds, keys = [type(it).__name__ for it in operations], sections[0]
    stacked = kinds[:1] == ["MergeModulelist"] and operations[0].dim == 0
    last, dimensions = operations[-1] if operations else None, state[name].dim()
    match kinds[stacked:]:
        case ["Concatenate"] if last and keys[1:] and not stacked and not sections[1:]:  # a table in shards
            yield name, Recipe(tuple((key,) for key in keys), False, last.dim % dimensions)
        case _ if keys[1:] and not stacked:
            message = f"the checkpoint has both `{keys[0]}` and `{keys[1]}`, two names for one weight"
            yield (
                name,
                InputError(message, hint="it mixes the files of two models or two saves; keep one of them"),
            )
        case []:
            yield name, Recipe(sections, stacked)
        case ["Concatenate"] if last:
            yield name, Recipe(sections, stacked, last.dim % dimensions)
        case ["Chunk" | "Split"] if last and not stacked:
            dim, targets = last.dim % dimensions, converter.target_patterns
            names = [name.replace(targets[0], target) for target in targets]
            edges = list(accumulate((state[it].shape[dim] for it in names if it in state), initial=0))
            if len(edges) == len(names) + 1 and theta[keys[0]].shape[dim : dim + 1] == (edges[-1],):
                yield from (
                    (it, Recipe(sections, False, dim, cut))
                    for it, cut in zip(names, pairwise(edges), strict=True)
                )
        case ["Transpose"] if last and {last.dim0 % dimensions, last.dim1 % dimensions} == {
            dimensions - 2,
            dimensions - 1,
        }:
            is_ready = last.check_dims and theta[keys[0]].shape == tuple(state[name].shape)
            yield name, Recipe(sections, stacked, transposed=not is_ready)
        case _:
            steps = " and ".join(kinds)
            message = f"transformers makes `{name}` of `{keys[0]}` by {steps}, which is not implemented"
            yield (
                name,
                InputError(
                    message, hint="save the model with `save_pretrained(..., save_original_format=False)`"
                ),
            )
