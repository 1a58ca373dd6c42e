"""Making a function an operator of torch."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("shardc", "FRAGMENT")


def operation(result: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.shardc.<name>`; `result` makes an empty result from its arguments."""

    # torch.library.custom_op would import the whole of dynamo on the first call.
    def register(body: Function) -> Function:
        name = body.__name__
        _LIBRARY.define(name + torch.library.infer_schema(body, mutates_args=()))
        _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, result, "Meta")
        return cast(Function, getattr(torch.ops.shardc, name).default)

    return register


def like_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def real_tokens(offsets: Tensor, count: Tensor) -> list[slice]:
    """Where in a step each row's real tokens are."""
    return list(map(slice, offsets.tolist(), (offsets + count).tolist()))
