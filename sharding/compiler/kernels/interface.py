"""The operations that each kind of target implements in its own way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor

# The score of a hidden key. It is finite, so that a page of hidden keys gives no NaN; the first real score
# then fades what such a page added to nothing.
LOWEST = -1e30


@dataclass(frozen=True)
class Rows:
    """Where a step's tokens stand in the cache."""

    start: Tensor
    count: Tensor
    page_table: Tensor


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int
    soft_cap: float

    def of(self, product: Register, distance: Register) -> Register:
        """The score of a key that is `distance` (int32) tokens before the query."""
        score = product * self.scale
        if self.soft_cap:
            score = (score / self.soft_cap).tanh() * self.soft_cap
        # A negative distance is a huge one to an unsigned comparison.
        return score.where(distance.compare("ult", self.window or 2**31 - 1), LOWEST)


@dataclass(frozen=True)
class Task:
    """The same work on every target: `body(kernel, *indices)` for each index of `shape`, in any order."""

    label: str
    shape: tuple[Size, ...]
    body: Callable[..., None]
    results: Sequence[Tensor]
    updated: Tensor | None = None  # the one of `results` that is changed in place
    cost: int = 1  # of one index, in elements


def lanes_along(kernels: "Kernels", size: int) -> int:
    """The widest vector that divides `size`, as `Buffer.vector` takes it: 0 is a scalar."""
    lanes = math.gcd(kernels.lanes, size)
    return lanes if lanes > 1 else 0


class Kernels(Protocol):
    """See `sharding.trace.ops` for what they mean. Products take and give float32."""

    lanes: int  # how many float32 values a thread takes at once
    threads_per_row: int  # how many should share the work of summing a row

    def evaluate(self, formula: Formula, result: Tensor) -> Tensor:
        """Fill `result`, which has the formula's shape of one or more dimensions."""

    def for_each(self, task: Task) -> list[Tensor]: ...

    def definitions(self) -> str:
        """What the module must hold for the operations written so far."""

    def project(self, x: Tensor, weight: WeightParts) -> Tensor:
        """x [rows, inputs] by a weight [outputs, inputs]."""

    def multiply_batches(self, left: Tensor, right: Tensor) -> Tensor: ...

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: WeightParts, shared_by: int) -> Tensor:
        """Row p is x[p // shared_by] by expert chosen[p]. It is undefined where that is negative."""

    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> Tensor: ...

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, scoring: Scoring
    ) -> Tensor: ...


def multiply_with_linalg(left: Tensor, right: Tensor) -> Tensor:
    """[batch, m, k] by [batch, k, n], as IREE schedules it. Floats give float32."""

    def add(_: object, a: Register, b: Register, total: Register) -> Register:
        return total + (a.to_f32() * b.to_f32() if total.is_float else a * b)

    element = left.element if left.element.startswith("i") else "f32"
    return left.code.einsum("bmk,bkn->bmn", [left, right], (*left.shape[:2], right.shape[2]), element, add)
