"""A GPU kernel as it is written: its threads, the memory that they share, and its grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce

from sharding.compiler.kernels.buffer import Buffer, narrowed, widened
from sharding.compiler.kernels.executable import Kernel, blocks
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.interface import Team
from sharding.compiler.mlir import Code, Register, Size, Tensor, names, shaped, types

THREADS = 128  # of a workgroup, unless the kernel has a reason for another number
WORKGROUPS_ACROSS = 32768  # Vulkan allows few in one dimension of a grid, and ROCm under 2^32 threads
WIDEST_ACCESS = 16  # bytes
_EXCHANGED_AT_ONCE = 4  # values of each thread
_READ_AT_ONCE = 8  # threads' values


def bytes_of(element: str) -> int:
    return max(1, int(element.lstrip("bfi")) // 8)


def power_of_two_from(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


@dataclass(frozen=True)
class AlignedBuffer(Buffer):
    """A vector must start at a multiple of its length. Told so, a card takes it in one access."""

    def _access(self, operation: str, stored: Sequence[Register], indices: Sequence[Size], lanes: int) -> str:
        row = self.shape[-1] if isinstance(self.shape[-1], int) else 1
        alignment = math.gcd(math.gcd(lanes, row) * bytes_of(self.stored), WIDEST_ACCESS)
        operands = [*stored, Register(self.code, self.name, self.type), *map(self.code.index, indices)]
        return f'"vector.{operation}"({names(operands)}) <{{alignment = {alignment}}}> : ({types(operands)})'

    def bits(self, indices: Sequence[Size], lanes: int) -> Register:
        """As they are stored."""
        if lanes < 2:
            return self.code.value(f"memref.load {self._at(indices)} : {self.type}", self.stored)
        type = f"vector<{lanes}x{self.stored}>"
        return self.code.value(f"{self._access('load', [], indices, lanes)} -> {type}", type)

    def put_bits(self, indices: Sequence[Size], value: Register) -> None:
        if value.lanes:
            self.code.line(f"{self._access('store', [value], indices, value.lanes)} -> ()")
        else:
            self.code.line(f"memref.store {value.name}, {self._at(indices)} : {self.type}")

    def vector(self, indices: Sequence[Size], lanes: int) -> Register:
        value = widened(self.bits(indices, lanes), self.element)
        return value.broadcast(1) if lanes == 1 else value

    def run(self, indices: Sequence[Size], count: int) -> Register:
        """So many neighbours; one is a scalar."""
        return self.vector(indices, count if count > 1 else 0)

    def __setitem__(self, indices: tuple[Size, ...], value: Register) -> None:
        self.put_bits(indices, narrowed(value, self.element))


@dataclass(frozen=True)
class SharedBuffer(AlignedBuffer):
    @property
    def type(self) -> str:
        return shaped("memref", self.shape, f"{self.stored}, #gpu.address_space<workgroup>")


class Workgroup(Kernel):
    """All its threads must reach every `barrier` and `across`."""

    def __init__(self, card: Card, threads: int, caller: Code, is_serial: bool = False) -> None:
        # For SPIR-V, an offset that turns out constant no longer fits the buffers' types.
        super().__init__(caller.opaque_zero if card.is_spirv else 0)
        self.card, self.threads = card, threads
        # Left to guess how many workgroups should share a multiprocessor, ptxas spills to fit one more.
        registers = "nvvm.minctasm = 1 : i32, " if is_serial and card.driver == "cuda" else ""
        self.attributes = (
            f"attributes {{{registers}translation_info = #iree_codegen.translation_info<"
            f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]>}}"
        )
        self.thread = self.code.value(f"gpu.thread_id x upper_bound {threads}", "index")

    def buffer(self, tensor: Tensor, shape: Sequence[Size] | None = None) -> AlignedBuffer:
        return AlignedBuffer(**vars(super().buffer(tensor, shape)))

    def shared(self, shape: Sequence[int], element: str) -> SharedBuffer:
        buffer = SharedBuffer(self.code, self.code.fresh("").name, tuple(shape), element)
        properties = f"<{{alignment = {WIDEST_ACCESS}, operandSegmentSizes = array<i32: 0, 0>}}>"
        self.code.at_entry(f'{buffer.name} = "memref.alloc"() {properties} : () -> {buffer.type}')
        return buffer

    def barrier(self) -> None:
        self.code.line("gpu.barrier")

    def run_of(self, *sizes: Size) -> int:
        """How many neighbours to take in one access, where that must divide all these sizes."""
        return 1 if self.card.is_spirv else math.gcd(*(it if isinstance(it, int) else 1 for it in sizes))

    def number(self) -> Register:
        across = self.code.value("stream.dispatch.workgroup.count[0] : index", "index")
        return self.workgroup(1) * across + self.workgroup(0)

    @contextmanager
    def one_of(self, shape: Sequence[Size]) -> Iterator[tuple[Register, ...]]:
        """This workgroup's indices, where `grid` was given the same shape."""
        sizes, number = list(map(self.size, shape)), self.number()
        with self.code.when(number.compare("ult", self.code.product(sizes))):
            yield number.unravel(sizes)

    def across(
        self,
        values: Sequence[Register],
        combine: Callable[[Register, Register], Register],
        count: int,
        stride: int = 1,
    ) -> list[Register]:
        """Each float combined over `count` threads that lie `stride` apart. Both are powers of two."""
        values, end = list(values), stride * count
        while stride < min(end, self.card.shuffle_lanes):
            values = [combine(value, self._shuffled(value, stride)) for value in values]
            stride *= 2
        while stride < end:
            taken = min(end // stride, _READ_AT_ONCE)
            first = self.thread - self.thread // stride % taken * stride
            for start in range(0, len(values), _EXCHANGED_AT_ONCE):
                some = range(start, min(len(values), start + _EXCHANGED_AT_ONCE))
                for at in some:
                    self._exchange[at - start, self.thread] = values[at]
                self.barrier()
                for at in some:
                    others = (self._exchange[at - start, first + it * stride] for it in range(taken))
                    values[at] = reduce(combine, others)
                self.barrier()
            stride *= taken
        return values

    @cached_property
    def _exchange(self) -> SharedBuffer:
        return self.shared((_EXCHANGED_AT_ONCE, self.threads), "f32")

    def _shuffled(self, value: Register, distance: int) -> Register:
        offset, width = (self.code.constant(it, "i32").name for it in (distance, self.card.shuffle_lanes))
        result, is_valid = self.code.fresh("f32"), self.code.fresh("i1")
        self.code.line(
            f"{result.name}, {is_valid.name} = gpu.shuffle xor {value.name}, {offset}, {width} : f32"
        )
        return result


class WorkgroupTeam(Team):
    """All of a workgroup's threads."""

    def __init__(self, kernel: Workgroup) -> None:
        self._kernel, self.size, self.member = kernel, kernel.threads, kernel.thread
        self._values = kernel.shared([kernel.threads], "f32")

    def total(self, value: Register) -> Register:
        return self._kernel.across([value], Register.__add__, self.size)[0]

    def total_before(self, value: Register) -> Register:
        self._values[self.member,] = value
        self._kernel.barrier()
        total = value.code.sum(self.member, lambda member: self._values[member,])
        self._kernel.barrier()
        return total


def grid(caller: Code, shape: Sequence[Size], wanted: Register | None = None) -> list[Register]:
    """A workgroup for each index. Where it is not `wanted` the grid is all zeros, which IREE skips."""
    count = caller.index(caller.product(shape))
    down = caller.index(blocks(count, WORKGROUPS_ACROSS))
    runs = count.compare("ne", 0) & wanted if wanted else count.compare("ne", 0)
    return [it.where(runs, 0) for it in ((count + down - 1) // down.max(1), down, caller.index(1))]
