"""A torch model whose weights are read as each operator needs them, so it may be larger than memory."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sharding.graph.state import weights_replaced
from sharding.theta import Lazy
from sharding.theta.layout import Array


def as_torch(array: Array) -> Tensor:
    """Floats become float32."""
    return torch.from_numpy(array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False))


class _OnDisk(Tensor):
    stored: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Lazy, dtype: torch.dtype) -> Self:
        tensor: Self = Tensor._make_wrapper_subclass(
            cls, stored.shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: as_torch(weight.stored.read()), (args, kwargs or {}))
        return func(*args, **kwargs)


def streamed(model: nn.Module, weights: Mapping[str, Lazy]) -> AbstractContextManager[object]:
    """Stand these tensors in for the state-dict entries of their names, and for any tied to those."""

    def stand_in(names: list[str], entry: Tensor) -> Tensor:
        stored = next((weights[name] for name in names if name in weights), None)
        with torch.inference_mode():
            return (
                _OnDisk(stored, torch.float32 if entry.is_floating_point() else entry.dtype)
                if stored
                else entry
            )

    return weights_replaced(model, stand_in)
