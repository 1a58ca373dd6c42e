"""A torch model whose weights are read as each operator needs them, so it may be larger than memory."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sharding.theta import Lazy
from sharding.theta.layout import Array


def as_torch(array: Array) -> Tensor:
    """Floats become float32."""
    return torch.from_numpy(array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False))


class _OnDisk(Tensor):
    stored: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Lazy, dtype: torch.dtype) -> Self:
        tensor: Self = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=dtype, device="cpu")
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda weight: as_torch(weight.stored.read()), (args, kwargs or {}))
        return func(*args, **kwargs)


def attach(model: nn.Module, weights: Mapping[str, Lazy]) -> None:
    """Stand these tensors in for the state-dict entries of their names, and for any tied to those."""
    state = model.state_dict(keep_vars=True)
    with torch.inference_mode():
        stand_ins = {
            id(state[name]): _OnDisk(
                tensor, torch.float32 if state[name].is_floating_point() else state[name].dtype
            )
            for name, tensor in weights.items()
        }
    for name, entry in state.items():
        path, _, key = name.rpartition(".")
        owner = model.get_submodule(path)
        store: dict[str, Any] = owner._parameters if key in owner._parameters else owner._buffers
        store[key] = stand_ins.get(id(entry), entry)
