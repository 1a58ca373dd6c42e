"""The instructions that multiply several numbers in each 32-bit lane, and add the products up."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sharding.compiler.kernels.buffer import narrowed
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.mlir import Register, names, types


@dataclass(frozen=True)
class Dot:
    inputs: int  # how many numbers a lane holds
    sums: str  # their element type
    add: Callable[[Register, Register, Register], Register] = field(
        compare=False
    )  # sums, words of x, words of the weight
    planes: int = 1  # x has 16 bits; as two planes, it is its high bytes and then its low ones
    is_two_instructions: bool = False


def instruction(name: str, result: str, *operands: Register) -> Register:
    call = f'llvm.call_intrinsic "llvm.{name}"({names(operands)}) : ({types(operands)}) -> {result}'
    return operands[0].code.value(call, result)


def _adding(name: str, element: str) -> Callable[[Register, Register, Register], Register]:
    return lambda sums, x, words: instruction(name, sums.type, sums, x.viewed(element), words.viewed(element))


def _multiplying_then_adding(name: str) -> Callable[[Register, Register, Register], Register]:
    def add(sums: Register, x: Register, words: Register) -> Register:
        total = (sums + instruction(name, sums.type, x.viewed("i16"), words.viewed("i16"))).viewed("f32")
        # Without the fence LLVM regroups the additions, and runs out of registers.
        fence = f'llvm.call_intrinsic "llvm.arithmetic.fence"({total.name}) : ({total.type}) -> {total.type}'
        return total.code.value(fence, total.type).viewed("i32")

    return add


FLOAT32 = Dot(
    1, "f32", lambda sums, x, words: words.cast("bitcast", "f32").times_plus(x.cast("bitcast", "f32"), sums)
)
# [2 x 8] bytes times [2 x 8] bytes, which gives all four products of their rows.
add_matrices = _adding("aarch64.neon.smmla", "i8")


def bfloat16_dot(unit: VectorUnit) -> Dot | None:
    """Intel's is slower than float32. Beside AMX it meets only a few rows, which wait for memory anyway."""
    if "avx512bf16" in unit.features and (unit.is_amd or unit.has_amx):
        return Dot(2, "f32", _adding(f"x86.avx512bf16.dpbf16ps.{32 * unit.lanes}", "bf16"))
    return Dot(2, "f32", _adding("aarch64.neon.bfdot", "bf16")) if "bf16" in unit.features else None


def as_bfloat16_pairs(unit: VectorUnit, floats: Register) -> Register:
    """Rounded, with two neighbours in each word."""
    half = floats.lanes // 2
    if "avx512bf16" not in unit.features or half != 16:
        return narrowed(floats, "bf16").viewed("i32")
    low, high = (floats.shuffle(floats, range(at, at + half)) for at in (0, half))
    return instruction("x86.avx512bf16.cvtne2ps2bf16.512", floats.typed("bf16"), high, low).viewed("i32")


def integer_dot(unit: VectorUnit) -> Dot | None:
    if "dotprod" in unit.features:
        return Dot(4, "i32", _adding("aarch64.neon.sdot", "i8"), planes=2)
    if "avx512vnni" in unit.features:
        # The form that saturates, which no sum here does. LLVM would split the plain one into two.
        return Dot(2, "i32", _adding(f"x86.avx512.vpdpwssds.{32 * unit.lanes}", "i16"))
    if name := _by_width(unit, "x86.avx2.pmadd.wd", "x86.avx512.pmaddw.d.512"):
        return Dot(2, "i32", _multiplying_then_adding(name), is_two_instructions=True)
    return None


def look_up_bytes(unit: VectorUnit, table: list[int], places: Register) -> Register:
    """Each byte of these words, which is under 16, becomes that entry of the table."""
    own = places.viewed("i8")
    name = _by_width(unit, "x86.avx2.pshuf.b", "x86.avx512.pshuf.b.512") or "aarch64.neon.tbl1"
    return instruction(name, own.type, own.code.constant(table * (own.lanes // 16), own.type), own).viewed(
        "i32"
    )


def _by_width(unit: VectorUnit, of_256_bits: str, of_512_bits: str) -> str | None:
    name, feature = {8: (of_256_bits, "avx2"), 16: (of_512_bits, "avx512bw")}.get(unit.lanes, ("", ""))
    return name if feature in unit.features else None
