"""shardc's experts behind transformers' interface: matmuls by expert, with the model's own code between."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.frontends.transformers.loading import library
from sharding.frontends.transformers.loading.conversion import Recipes
from sharding.frontends.transformers.loading.recipes import Recipe
from sharding.trace.ops import linear_by_expert

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


def hold_as_stored(experts: Any, path: str, recipes: Recipes) -> None:
    """Give it its weights as the checkpoint has them: two with scales of their own cannot be fused."""
    experts.stored_as = {}
    for name in (it for it in _PROJECTIONS if hasattr(experts, it)):
        recipe, shape = recipes.get(f"{path}.{name}"), list(getattr(experts, name).shape)
        parts = {name: recipe}
        if (
            isinstance(recipe, Recipe)
            and len(recipe.sections) == 2
            and recipe.dim == 1
            and not experts.is_transposed
        ):
            halves = (replace(recipe, sections=(keys,)) for keys in recipe.sections)
            parts, shape[1] = dict(zip(("gate_proj", "up_proj"), halves, strict=True)), shape[1] // 2
        experts.stored_as[name] = tuple(parts)
        delattr(experts, name)
        for part, own in parts.items():
            setattr(experts, part, nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))
            if own:
                recipes[f"{path}.{part}"] = own


def linear(experts: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    weights = (getattr(experts, part) for part in experts.stored_as[name])
    products = [linear_by_expert(x, chosen, it.mT if experts.is_transposed else it) for it in weights]
    return torch.cat(products, -1) if products[1:] else products[0]


def mix_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    chosen, shares = top_k_index.to(torch.int32), top_k_weights.float()[..., None]
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    inner = linear(experts, first, hidden_states[:, None], chosen)
    if experts.has_bias:
        inner = inner + functional.embedding(chosen, getattr(experts, f"{first}_bias"))
    each = linear(experts, "down_proj", library.gated(experts, inner), chosen)
    bias = functional.embedding(chosen, experts.down_proj_bias) if experts.has_bias else None
    if experts.has_post_expert_norm:
        each, bias = library.normed(experts, each if bias is None else each + bias, top_k_index), None
    mixed = (each.float() * shares).sum(1)
    # The bias comes last, so that the ranks add up one row for a token, not one for each choice.
    return (mixed if bias is None else mixed + (bias * shares).sum(1)).to(hidden_states.dtype)
