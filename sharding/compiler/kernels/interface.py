"""The operations that each kind of target implements in its own way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sharding.compiler.kernels.executable import Kernel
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
class Attending:
    """The settings of `paged_attention`, and its optional tensors."""

    scale: float
    window: int
    chunk: int
    soft_cap: float
    value_start: int
    value_width: int
    sinks: Tensor | None
    key_bias: Tensor | None

    def score(self, product: Register, query: Register, key: Register, bias: Register | None) -> Register:
        """`query` and `key` are int32 positions, of which one may be a vector."""
        score = product * self.scale
        if self.soft_cap:
            score = (score / self.soft_cap).tanh() * self.soft_cap
        distance = key.like(query) - key if key.lanes else query - key
        # A negative distance is a huge one to an unsigned comparison.
        is_seen = distance.compare("ult", self.window or 2**31 - 1)
        if self.chunk:
            is_seen &= distance.compare("ule", query % self.chunk)
        return (score if bias is None else score + bias).where(is_seen, LOWEST)

    def bias(self, kernel: Kernel, head: Register, key: Register, lanes: int = 0) -> Register | None:
        return kernel.buffer(self.key_bias).vector((head, key), lanes) if self.key_bias else None

    def oldest(self, query: Register) -> Register:
        """The first position that a query sees."""
        first = query // self.chunk * self.chunk if self.chunk else query.like(0)
        return (query + 1 - self.window).max(first) if self.window else first

    def before_any_key(self, kernel: Kernel, head: Register) -> list[Register]:
        """The highest score of a running softmax, and the sum of its shares."""
        if self.sinks:
            return [kernel.buffer(self.sinks)[head,], kernel.code.constant(1, "f32")]
        return [kernel.code.constant(LOWEST, "f32"), kernel.code.constant(0, "f32")]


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
    """See `sharding.trace.ops` for what they mean. Products take float32, and give any float type."""

    lanes: int  # how many float32 values a thread takes at once
    takes_narrow_floats: bool  # its products take bfloat16 and float16 as they are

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

    def write_cache(self, cache: Tensor, planes: Sequence[Tensor], rows: Rows) -> Tensor: ...

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, how: Attending
    ) -> Tensor: ...


def multiply_with_linalg(left: Tensor, right: Tensor) -> Tensor:
    """[batch, m, k] by [batch, k, n], as IREE schedules it. Floats give float32."""

    def add(_: object, a: Register, b: Register, total: Register) -> Register:
        return total + (a.to_f32() * b.to_f32() if total.is_float else a * b)

    element = left.element if left.element.startswith("i") else "f32"
    return left.code.einsum("bmk,bkn->bmn", [left, right], (*left.shape[:2], right.shape[2]), element, add)
