"""A module's weights, under the names that its `state_dict` gives them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from sharding.trace.torch_private import tensor_slots


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: it for name, it in model.state_dict(keep_vars=True).items() if isinstance(it, Tensor)}


@contextmanager
def weights_replaced(
    model: nn.Module, replace: Callable[[list[str], Tensor], Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Swap each weight for what `replace` makes of its names and itself. A tied weight has several names."""
    weights = weights_of(model)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in weights.items():
        names.setdefault(tensor, []).append(name)
    new = {tensor: replace(group, tensor) for tensor, group in names.items()}
    stores = [store for module in model.modules() for store in tensor_slots(module)]
    slots = [(store, key, tensor) for store in stores for key, tensor in store.items() if tensor in new]
    try:
        for store, key, tensor in slots:
            store[key] = new[tensor]
        yield {name: new[tensor] for name, tensor in weights.items()}
    finally:
        for store, key, tensor in slots:
            store[key] = tensor
