"""A torch model whose weights are read as each operator needs them, so it may be larger than memory."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from sharding.frontends.protocol import Readable
from sharding.theta.layout import Array
from sharding.trace.torch_private import OnDemand
from sharding.trace.weights import weights_replaced


def as_torch(array: Array) -> Tensor:
    """Floats become float32."""
    return torch.from_numpy(array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False))


def streamed(model: nn.Module, weights: Mapping[str, Readable]) -> AbstractContextManager[object]:
    """Stand these tensors in for the state-dict entries of their names, and for any tied to those."""

    def stand_in(names: list[str], entry: Tensor) -> Tensor:
        stored = next((weights[name] for name in names if name in weights), None)
        if stored is None:
            return entry
        dtype = torch.float32 if entry.is_floating_point() else entry.dtype
        with torch.inference_mode():
            return OnDemand(entry.shape, dtype, lambda: as_torch(stored.read()))

    return weights_replaced(model, stand_in)
