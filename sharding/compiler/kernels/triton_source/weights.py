# mypy: ignore-errors
# ruff: noqa: RET505
"""A tile of a weight in any format. `theta/quantization.py` says what the parts mean."""

import triton
import triton.language as tl

# An integer of up to 23 bits, put into the low bits of this float, is added to it exactly.
TWO_TO_23 = tl.constexpr(8388608.0)
TWO_TO_23_BITS = tl.constexpr(0x4B000000)


@triton.jit
def pick(options, which):
    chosen = options[0]
    for number in tl.static_range(1, len(options)):
        chosen = tl.where(which == number, options[number], chosen)
    return chosen


@triton.jit
def read_tile(weight, output, at, outputs, inputs, element: tl.constexpr, form: tl.constexpr):
    """[outputs, depth], from this output and this depth on. It is finite past the weight's ends.

    `weight` is the kernel's parts, pitches and sizes, the number of one weight among them, and an expert.
    """
    box = _box(weight, output, at, outputs, inputs, form)
    tile = _numbers(weight, box, form.values, False, form)
    if form.scale is not None:
        if form.zero_point is not None:
            tile -= _numbers(weight, box, form.zero_point, form.groups is not None, form)
        elif form.values.numbers == "unsigned":
            tile -= TWO_TO_23 + form.middle
        if not form.scales_products:
            tile *= _scales(weight, box, form)
    return tl.trans(tile.to(element)) if form.is_transposed else tile.to(element)


@triton.jit
def read_scales(weight, output, at, outputs, inputs, form: tl.constexpr):
    """[outputs or 1, 1], for a tile that was read without them."""
    scales = _scales(weight, _box(weight, output, at, outputs, inputs, form), form)
    return tl.trans(scales) if form.is_transposed else scales


@triton.jit
def _box(weight, output, at, outputs, inputs, form: tl.constexpr):
    """The tile's first row and column, and where the weight's rows and columns end."""
    first = weight[4] * form.window_stride + form.window_first
    if form.is_transposed:
        return first + at, output, first + inputs, outputs
    else:
        return first + output, at, first + outputs, inputs


@triton.jit
def _scales(weight, box, form: tl.constexpr):
    scales = _numbers(weight, box, form.scale, form.groups is not None, form)
    if form.global_scale is not None:
        overall = tl.load(_start_of(weight, form.global_scale))
        scales *= 1 / overall if form.divides else overall
    return scales


@triton.jit
def _start_of(weight, part: tl.constexpr):
    parts, _, sizes, which, expert = weight
    return pick(parts[part.index], which) + expert.to(tl.int64) * pick(sizes[part.index], which)


@triton.jit
def _stored_indices(first, end, axis: tl.constexpr):
    """Those of a tile's stored elements along one axis, and whether each exists."""
    count: tl.constexpr = axis.tile // axis.shared
    cover: tl.constexpr = axis.step * axis.per_word
    if cover == 0:
        return tl.zeros((1,), tl.int32), tl.full((1,), True, tl.int1)
    else:
        # The first form tells Triton that they are neighbours, which it reads 16 bytes at a time.
        if cover == axis.shared:
            indices = first // cover + tl.arange(0, count)
        else:
            indices = (first + tl.arange(0, count) * axis.shared) // cover
        if axis.is_ragged:
            return indices, indices < (end + (cover - 1)) // cover
        else:
            return indices, tl.full((count,), True, tl.int1)


@triton.jit
def _numbers(weight, box, part: tl.constexpr, by_group: tl.constexpr, form: tl.constexpr):
    """A part's number for each element, or for each row or column. An unsigned one has `TWO_TO_23` added."""
    row, column, row_end, column_end = box
    rows, has_row = _stored_indices(row, row_end, part.rows)
    if by_group:
        places, has_column = _stored_indices(column, column_end, form.groups.columns)
        columns = tl.load(_start_of(weight, form.groups) + places, has_column, 0)
        columns = tl.minimum(tl.maximum(columns, 0), form.group_count - 1)
    else:
        columns, has_column = _stored_indices(column, column_end, part.columns)
    pitch = pick(weight[1][part.index], weight[3])
    if part.is_transposed:
        offsets = rows[:, None] + columns.to(tl.int64)[None, :] * pitch
    else:
        offsets = rows.to(tl.int64)[:, None] * pitch + columns[None, :]
    words = tl.load(_start_of(weight, part) + offsets, has_row[:, None] & has_column[None, :], 0)
    if part.bits == 0:
        return _spread(_decoded(words, part.numbers, form.has_float8), part)
    elif part.columns.takes_whole_words:
        return _decoded(_unpacked(words.to(tl.int32), part, 0, 1), part.numbers, False)
    elif part.rows.takes_whole_words:
        return _decoded(tl.trans(_unpacked(tl.trans(words).to(tl.int32), part, 0, 1)), part.numbers, False)
    else:
        if part.rows.per_word > 1:
            inside = _place_in_word(row, part.rows)[:, None]
        else:
            inside = _place_in_word(column, part.columns)[None, :]
        if part.fields != 0:
            inside = (part.fields >> inside * 4) & 15
        words = _spread(words.to(tl.int32) + part.lacks, part)
        return _decoded((words >> inside * part.bits) & ((1 << part.bits) - 1), part.numbers, False)


@triton.jit
def _unpacked(words, part: tl.constexpr, first: tl.constexpr, stride: tl.constexpr):
    """Each word's numbers at these places, side by side. They stay in the thread that has read the word."""
    if stride == part.rows.per_word * part.columns.per_word:
        field: tl.constexpr = (part.fields >> 4 * first) & 15 if part.fields != 0 else first
        return (words >> field * part.bits) & ((1 << part.bits) - 1)
    else:
        even, odd = (
            _unpacked(words, part, first, 2 * stride),
            _unpacked(words, part, first + stride, 2 * stride),
        )
        return tl.interleave(even, odd)


@triton.jit
def _place_in_word(first, axis: tl.constexpr):
    if axis.step == 0:
        return tl.zeros((1,), tl.int32)
    else:
        return ((first + tl.arange(0, axis.tile)) // axis.step) & (axis.per_word - 1)


@triton.jit
def _spread(stored, part: tl.constexpr):
    """Repeats each element over those that share it. A single row or column is left to broadcasting."""
    down: tl.constexpr = stored.shape[0]
    across: tl.constexpr = stored.shape[1]
    height: tl.constexpr = part.rows.tile if down > 1 else 1
    width: tl.constexpr = part.columns.tile if across > 1 else 1
    if down == height and across == width:
        return stored
    else:
        repeated = tl.broadcast_to(stored[:, None, :, None], (down, height // down, across, width // across))
        return tl.reshape(repeated, (height, width))


@triton.jit
def _decoded(stored, numbers: tl.constexpr, has_float8: tl.constexpr):
    if numbers == "unsigned":
        return (stored | TWO_TO_23_BITS).to(tl.float32, bitcast=True)
    elif numbers == "e4m3":
        return from_e4m3(stored, has_float8)
    elif numbers == "e5m2":
        return _from_half_bits(stored.to(tl.int32) << 8)
    elif numbers == "e2m1":
        return _from_half_bits(((stored & 7) << 9) | ((stored & 8) << 12)) * 16384.0
    elif numbers == "e8m0":
        return tl.maximum((stored.to(tl.int32) & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def from_e4m3(stored, has_float8: tl.constexpr):
    if has_float8:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # the mask clears the bit of the exponent that e4m3 lacks
        return _from_half_bits((stored.to(tl.int32) << 7) & 0xBFFF) * 256.0


@triton.jit
def _from_half_bits(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
