"""All-reduce and all-gather inside a module, through memory that the ranks of one host share.

In each round a rank copies a piece into its slot, counts the round, waits for the others' counts, and reads
all slots in rank order. It can be only one round ahead of another, so two sets of slots are enough.
Between hosts, the module makes the C calls that the host has listed, such as those of MPI.
"""

from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Executables, Kernel
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Register, Tensor, formals, names
from sharding.ir.communicator import CALL_WORDS, LINE, NATIVE_COLLECTIVE, Communicator, Given

_POINTER = "!llvm.ptr"
# A kernel is linked with no library. So: Linux's instruction and registers for a system call, and
# the numbers of `sched_yield` and `nanosleep`. On any other system no host connects the ranks.
_SYSTEM_CALLS = {
    "x86_64": ("syscall", "={ax},{ax},{di},{si},~{rcx},~{r11}", 24, 35),
    "aarch64": ("svc #0", "={x0},{x8},{x0},{x1}", 124, 101),
}

_VECTORS = range(32)
# IREE refuses a call through a pointer. So: the instructions that call the first of eight words in memory
# with the other seven, their operands, and the registers that a C function may change.
_C_CALLS = {
    "x86_64": (
        "mov %rsp, %r13; sub $$136, %rsp; and $$-16, %rsp; sub $$8, %rsp; pushq 56(%r12); mov 8(%r12), %rdi; "
        "mov 16(%r12), %rsi; mov 24(%r12), %rdx; mov 32(%r12), %rcx; mov 40(%r12), %r8; mov 48(%r12), %r9; "
        "call *(%r12); mov %r13, %rsp",
        "={eax},{r12}",
        [
            "r13",
            "rcx",
            "rdx",
            "rsi",
            "rdi",
            "r8",
            "r9",
            "r10",
            "r11",
            "flags",
            *(f"xmm{it}" for it in _VECTORS),
        ],
    ),
    "aarch64": (
        "ldp x16, x0, [x20]\\0A ldp x1, x2, [x20, 16]\\0A ldp x3, x4, [x20, 32]\\0A "
        "ldp x5, x6, [x20, 48]\\0A blr x16",
        "={w0},{x20}",
        [*(f"x{it}" for it in range(1, 19)), "lr", "cc", *(f"v{it}" for it in _VECTORS)],
    ),
}


@dataclass(frozen=True)
class _Collective:
    """Addresses and sizes are indices."""

    code: Code
    architecture: str
    communicator: Register

    def __getattr__(self, field: str) -> Register:
        return self.load(self.communicator + 8 * Communicator._fields.index(field), "i64").to_index()

    def pointer(self, address: Register) -> str:
        return self.code.value(
            f"llvm.inttoptr {address.cast('index_castui', 'i64').name} : i64 to {_POINTER}", ""
        ).name

    def load(self, address: Register, type: str, how: str = "<alignment = 1>") -> Register:
        return self.code.value(f"llvm.load {self.pointer(address)} {how} : {_POINTER} -> {type}", type)

    def store(self, value: Register, address: Register, how: str = "<alignment = 1>") -> None:
        self.code.line(f"llvm.store {value.name}, {self.pointer(address)} {how} : {value.type}, {_POINTER}")

    def flag(self, line: Register | int) -> Register:
        return self.load(self.flags + self.code.index(line) * LINE, "i64", "atomic acquire <alignment = 8>")

    def wait_for(self, rank: Register, count: Register) -> None:
        """It spins, then yields, then sleeps, so that a rank on the same core can run. An abort ends it."""
        code, tries, more = self.code, self.code.fresh("index"), self.code.fresh("index")
        opening = (
            f"{code.fresh('').name} = scf.while ({tries.name} = {code.index(0).name}) : (index) -> index"
        )
        with code.region(opening, "} do {"):
            is_late = self.flag(rank + 1).compare("slt", count) & self.flag(0).compare("eq", 0)
            code.line(f"scf.condition({is_late.name}) {tries.name} : index")
        code.line(f"^bb0({more.name}: index):")
        with code.when(more.compare("uge", self.spins)):
            text, registers, *numbers = _SYSTEM_CALLS[self.architecture]
            yield_core, sleep = (code.constant(it, "i64") for it in numbers)
            duration = self.communicator + 8 * Communicator._fields.index("sleep_seconds")
            number = yield_core.where((more - self.spins).compare("ult", self.yields), sleep)
            given = [number, duration.cast("index_castui", "i64"), code.constant(0, "i64")]
            call = f'llvm.inline_asm has_side_effects "{text}", "{registers},~{{memory}}" {names(given)}'
            code.value(f"{call} : (i64, i64, i64) -> i64", "i64")
        code.line(f"scf.yield {(more + 1).name} : index")
        code.line("}")

    def one_round(self, given: Buffer, taken: Buffer, start: Register, adds: Register) -> None:
        code, length, slot_bytes, ranks = (
            self.code,
            self.code.index(given.shape[0]),
            self.slot_bytes,
            self.ranks,
        )
        count, size = self.flag(self.rank + 1) + 1, (length - start).min(slot_bytes)
        slots, whole = self.slots + count.to_index() % 2 * ranks * slot_bytes, size // LINE * LINE
        own = slots + self.rank * slot_bytes
        for first, stop, width in ((0, whole, LINE), (whole, size, 1)):
            with code.each(first, stop, width) as at:
                self.store(given.vector([start + at], width), own + at)
        self.store(count, self.flags + (self.rank + 1) * LINE, "atomic release <alignment = 8>")
        with code.each(0, ranks) as rank:
            self.wait_for(rank, count)
        for first, stop, width in ((0, whole, LINE), (whole, size, 4)):
            with code.when(adds), code.each(first, stop, width) as at:
                taken[start + at,] = self._sum(slots + at, slot_bytes, ranks, width // 4).viewed("i8")
        for first, stop, width in ((0, whole, LINE), (whole, size, 1)):
            with (
                code.when(adds.compare("eq", 0)),
                code.each(0, ranks) as rank,
                code.each(first, stop, width) as at,
            ):
                taken[rank * length + start + at,] = self.load(
                    slots + rank * slot_bytes + at, f"vector<{width}xi8>"
                )

    def make_calls(self, first: Register, given: Buffer, taken: Buffer, words: Buffer) -> None:
        """One that fails sets the abort flag."""
        code, length = self.code, self.code.index(given.shape[0]).cast("index_castui", "i64")
        source, target = (
            code.value(f"llvm.ptrtoint {it.pointer([0]).name} : {_POINTER} to i64", "i64")
            for it in (given, taken)
        )
        known = {Given.SOURCE: source, Given.TARGET: target, Given.BYTES: length, Given.FLOATS: length // 4}

        def word(address: Register) -> Register:
            kind, value = self.load(address, "i64"), self.load(address + 8, "i64")
            for name, own in known.items():
                value = own.where(kind.compare("eq", name.value), value)
            return value

        def call(row: list[Register]) -> list[Register]:
            with code.each(0, CALL_WORDS) as at:
                words[at,] = word(row[0] + at * 16)
            text, operands, changed = _C_CALLS[self.architecture]
            registers = ",".join([operands, *(f"~{{{it}}}" for it in (*changed, "memory"))])
            assembly = f'llvm.inline_asm has_side_effects "{text}", "{registers}" {words.pointer([0]).name}'
            status = code.value(f"{assembly} : ({_POINTER}) -> i32", "i32")
            with code.when(status.compare("ne", 0)):
                self.store(code.constant(1, "i64"), self.flags)
            return [row[0] + 16 * CALL_WORDS]

        code.repeat(lambda row: self.load(row[0] + 8, "i64").compare("ne", 0), call, [first])

    def _sum(self, first: Register, apart: Register, count: Register, lanes: int) -> Register:
        type = f"vector<{lanes}xf32>"
        (total,) = self.code.loop(
            1,
            count,
            1,
            lambda at, it: [it[0] + self.load(first + at * apart, type)],
            [self.load(first, type)],
        )
        return total


def define_collectives(executables: Executables, architecture: str) -> str:
    """The function that `iree/step_functions.py` calls. It adds, unless the result is the longer."""
    caller, kernel = Code(), Kernel()
    buffers = [caller.fresh("!hal.buffer") for _ in range(2)]
    *lengths, high, low = sizes = [caller.fresh("index") for _ in range(4)]
    given, taken = map(_imported, buffers, lengths, ("", "consume "))
    code, source, target = kernel.code, kernel.buffer(given), kernel.buffer(taken)
    high, low, length, whole = (code.index(kernel.size(it)) for it in (high, low, *lengths))
    collective = _Collective(
        code,
        architecture,
        ((high.cast("index_castui", "i64") << 24) + low.cast("index_castui", "i64")).to_index(),
    )
    adds = length.compare("eq", whole)
    with code.when((calls := collective.reducing.where(adds, collective.gathering)).compare("ne", 0)):
        collective.make_calls(calls, source, target, kernel.scratch([CALL_WORDS], "i64"))
    with (
        code.when(calls.compare("eq", 0)),
        code.each(0, (length + collective.slot_bytes - 1) // collective.slot_bytes) as turn,
    ):
        collective.one_round(source, target, turn * collective.slot_bytes, adds)
    filled = executables.launch("exchange", kernel, [1], taken, in_place=True)
    caller.value(f"util.optimization_barrier {filled.name} : {filled.type}", filled.type)
    header = f"util.func public @{NATIVE_COLLECTIVE}({formals([*buffers, *sizes])})"
    return f"{header} {{\n{caller.text()}\n  util.return\n}}"


def _imported(buffer: Register, length: Register, how: str) -> Tensor:
    take = f"hal.tensor.import {ON_THE_DEVICE} {how}{buffer.name} : {buffer.type}"
    return buffer.code.tensor([length], "i8", lambda it: f"{take} -> {it.sized_type}")
