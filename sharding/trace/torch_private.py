"""Everything that shardc uses of torch's private API. A new release of torch is checked against this file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import get_decompositions as further_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._python_dispatch import _pop_mode_temporarily as without_top_mode

from sharding.trace.replacing import replaced

__all__ = [
    "FakeTensor",
    "TorchDispatchMode",
    "core_decompositions",
    "further_decompositions",
    "pytree",
    "statically_known_true",
    "without_modes",
    "without_top_mode",
]

DEPENDS_ON_DATA = (DataDependentOutputException, DynamicOutputShapeException)
CALL = "_call_impl"  # the attribute that calling a module runs, hooks included
MODULE_PARTS = ("_parameters", "_buffers", "_modules")

check: Callable[..., None] = torch._check


def schema_of(op: Any) -> Any:
    return op._schema


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """How torch itself writes an operator in terms of others."""
    return op.decompose if op.namespace == "aten" and op._can_decompose() else None


def tensor_slots(module: nn.Module) -> list[dict[str, Any]]:
    """Where it keeps its own parameters and buffers. Any tensor can be put there."""
    return [module._parameters, module._buffers]


def children_of(module: nn.Module) -> list[nn.Module]:
    """Unlike `children`, it lists a module as often as it stands there."""
    return [child for child in module._modules.values() if child is not None]


@contextmanager
def tracing() -> Iterator[None]:
    """Under inference mode, `linear` and its kin reach a dispatch mode whole."""
    with torch.inference_mode(), enable_python_dispatcher(), ExitStack() as flags:
        # Libraries skip their data-dependent shortcuts under these, as they do for torch.export.
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            flags.enter_context(replaced(torch.compiler, flag, True))
        yield


@dataclass(frozen=True)
class _Named(Source):
    label: str

    @property
    def name(self) -> str:
        return self.label


class _Environment(ShapeEnv):
    def _get_user_frame(self) -> None:
        """shardc keeps source locations itself. To find this one, torch would import all of torch.export."""


class SymbolicSizes:
    """torch's reasoning about sizes. It appends each assumption that it makes to `guards`."""

    def __init__(self, guards: list[Any]) -> None:
        self._environment = _Environment(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._environment.guards = guards
        self.fakes = FakeTensorMode(
            shape_env=self._environment, allow_non_fake_inputs=True, static_shapes=True
        )
        self.fakes.cache_enabled = False  # each kind of layer is traced once, so its keys only cost time

    def new_size(self, name: str, example: int) -> Any:
        symbol = self._environment.create_symbol(example, _Named(name), DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=example)

    def fake_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return FakeTensor(self.fakes, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))


def expression_of(size: Any) -> tuple[Any, type]:
    """A symbolic size's sympy expression, and the Python type that it stands for."""
    return size.node.expr, size.node.pytype


class OnDemand(Tensor):
    """A tensor without data, which `load` makes anew for each operator that reads it."""

    load: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, load: Callable[[], Tensor]) -> Self:
        tensor: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.load = load
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, loaded = pytree.tree_map_only(cls, lambda tensor: tensor.load(), (args, kwargs or {}))
        return func(*args, **loaded)
