"""What the dot instructions compute, by their manuals, in operations that any CPU has."""

from sharding.compiler.kernels.buffer import narrowed
from sharding.compiler.kernels.cpu import dots, stream_sums


def _lanes(vector, count):
    """For each place within a lane of `count` numbers, the vector of those numbers."""
    words, bits = vector.viewed("i32"), 32 // count
    if vector.element == "bf16":
        return [it.cast("bitcast", "f32") for it in (words << 16, words & -(2**16))]
    return [(words << 32 - bits * (at + 1)).apply("arith.shrsi", 32 - bits) for at in range(count)]


def _dot(sums, first, second):
    count = first.lanes // sums.lanes
    for a, b in zip(_lanes(first, count), _lanes(second, count), strict=True):
        sums = sums + a * b
    return sums


def _matrices(sums, first, second):
    """Lane 2i + j gains row i of the first times row j of the second."""
    for half in (0, 4):
        a = first.shuffle(first, [8 * row + half + at for row in (0, 0, 1, 1) for at in range(4)])
        b = second.shuffle(second, [8 * row + half + at for row in (0, 1, 0, 1) for at in range(4)])
        sums = _dot(sums, a, b)
    return sums


def _table(table, places):
    """Only for the places under 16, and a table that repeats."""
    result = places.like(0)
    for entry in range(16):
        result = table.shuffle(table, [entry] * places.lanes).where(places.compare("eq", entry), result)
    return result


def _plain_instruction(name, result, *operands):
    if "cvtne2ps2bf16" in name:
        high, low = operands
        return narrowed(low.shuffle(high, range(2 * low.lanes)), "bf16")
    if "pmadd" in name:
        return _dot(operands[0].code.constant(0, result), *operands)
    return (_table if "pshuf" in name or "tbl1" in name else _matrices if "smmla" in name else _dot)(
        *operands
    )


def use_plain_instructions(monkeypatch):
    monkeypatch.setattr(dots, "instruction", _plain_instruction)
    # This CPU may have no register as wide as the vector.
    monkeypatch.setattr(stream_sums, "computed_here", lambda _, vector: vector)
