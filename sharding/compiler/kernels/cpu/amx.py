"""Intel's AMX. Each of its eight registers holds 16 rows of 16 words: floats, or pairs of bfloat16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.executable import Executables, Kernel
from sharding.compiler.mlir import Code, Register, Size, names, static, types
from sharding.targets import ASK_FOR_TILES

SIDE = 16
_REGISTERS = 8
_SYSTEM_CALL = "={ax},{ax},{di},{si},~{rcx},~{r11}"
# The palette, the bytes of each register's rows, and how many rows each has.
_CONFIGURATION = [1, *[0] * 15, *[4 * SIDE, 0] * _REGISTERS, *[0] * 16, *[SIDE] * _REGISTERS, *[0] * 8]


def _call(code: Code, name: str, *operands: Register) -> None:
    code.line(f'llvm.call_intrinsic "llvm.x86.{name}"({names(operands)}) : ({types(operands)}) -> ()')


def _register(code: Code, number: int) -> Register:
    return code.value(f"llvm.mlir.constant({number} : i8) : i8", "i8")


def _rows_at(buffer: Buffer, indices: Sequence[Size]) -> tuple[Register, Register]:
    """The address of the first, and the bytes from one to the next."""
    stride = static(buffer.shape[-1]) * buffer.stored_bits // 8
    return buffer.pointer(indices), buffer.code.constant(stride, "i64")


@contextmanager
def configured(kernel: Kernel) -> Iterator[None]:
    code, memory = kernel.code, kernel.scratch([len(_CONFIGURATION)], "i8")
    memory[0,] = code.constant(_CONFIGURATION, f"vector<{len(_CONFIGURATION)}xi8>")
    _call(code, "ldtilecfg", memory.pointer((0,)))
    yield
    _call(code, "tilerelease")  # else Linux saves 8 KiB at every switch of threads


def zero(code: Code, register: int) -> None:
    _call(code, "tilezero", _register(code, register))


def load(register: int, buffer: Buffer, indices: Sequence[Size]) -> None:
    _call(buffer.code, "tileloadd64", _register(buffer.code, register), *_rows_at(buffer, indices))


def store(register: int, buffer: Buffer, indices: Sequence[Size]) -> None:
    _call(buffer.code, "tilestored64", _register(buffer.code, register), *_rows_at(buffer, indices))


def add_product(code: Code, sums: int, left: int, right: int) -> None:
    """sums[m, n] gains, for each k, the two products of the pair left[m, k] with the pair right[k, n]."""
    _call(code, "tdpbf16ps", *(_register(code, it) for it in (sums, left, right)))


def define_request(executables: Executables) -> str:
    """An initializer that asks Linux for the registers, which a process must do before it touches one."""
    caller, kernel = Code(), Kernel()
    answer, code = caller.fresh_tensor((1,), "i64"), kernel.code
    given = names(code.constant(it, "i64") for it in ASK_FOR_TILES)
    call = f'llvm.inline_asm has_side_effects "syscall", "{_SYSTEM_CALL}" {given}'
    kernel.buffer(answer)[0,] = code.value(f"{call} : (i64, i64, i64) -> i64", "i64")
    answered = executables.launch("ask_for_tiles", kernel, [1], answer)
    caller.value(f"util.optimization_barrier {answered.name} : {answered.type}", answered.type)
    return f"util.initializer {{\n{caller.text()}\n  util.return\n}}"
