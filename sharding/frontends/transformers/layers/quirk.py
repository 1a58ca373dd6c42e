"""What a quirk is: a class that is mixed into one of transformers' own."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharding.trace.torch_private import without_modes


class Quirk:
    def adapt(self: Any, config: Any) -> None:
        """Called once, with the text model's config."""

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        """Computed now, and not traced."""
        with without_modes():
            return make()

    def beside(self, name: str) -> Any:
        """A function of the model's own file."""
        return getattr(sys.modules[type(self).__bases__[-1].__module__], name)


def split_heads(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, width)).transpose(1, 2)
