"""How a model's weights are made of a checkpoint's tensors. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from sharding.theta import Lazy, Theta, stack
from sharding.theta.layout import Array
from sharding.theta.quantized import concatenate


@dataclass(frozen=True)
class Recipe:
    """How one of the model's weights is made of stored tensors."""

    sections: tuple[tuple[str, ...], ...]  # joined along `dim`; each is one key, or one for each expert
    stacked: bool = False
    dim: int = 0
    cut: tuple[int, int] | None = None  # it is only this range of `dim`
    transposed: bool = False  # in its last two dimensions
    paired_heads: int = 0  # its rows are so many heads of rotary pairs, which the model reads as two halves

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key for section in self.sections for key in section)

    def views(self, theta: Theta, name: str) -> list[Lazy]:
        """Its sections, before any transposing."""
        views = [
            stack([theta[key] for key in keys], name) if self.stacked else theta[keys[0]]
            for keys in self.sections
        ]
        return [view.cut(self.dim, [self.cut]) for view in views] if self.cut else views

    def view(self, theta: Theta, name: str) -> Lazy:
        views = self.views(theta, name)
        return concatenate(views, self.dim, name) if views[1:] else views[0]


class Views:
    """Makes each weight's view once, since stacking tens of thousands of experts takes a while."""

    def __init__(self, theta: Theta) -> None:
        self.theta = theta
        self.of: Callable[[Recipe, str], Lazy] = cache(lambda recipe, name: recipe.view(theta, name))


@dataclass(frozen=True)
class Converted:
    """A weight as transformers holds it, read when it is needed."""

    recipe: Recipe
    theta: Theta

    def read(self) -> Array:
        array = np.concatenate(
            [np.atleast_1d(it.read()) for it in self.recipe.views(self.theta, "")], self.recipe.dim
        )
        if heads := self.recipe.paired_heads:
            array = array.reshape(heads, -1, 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        whole = self.theta[self.recipe.keys[0]]
        return (
            array.swapaxes(-1, -2) if self.recipe.transposed else array if whole.shape else array.reshape(())
        )
