# mypy: ignore-errors
# ruff: noqa: RET505, SIM102
"""x times the transposes of some weights, dense or by expert."""

import triton
import triton.language as tl

from sharding.compiler.kernels.triton_source.weights import pick, read_scales, read_tile


@triton.jit
def matmul(
    x,
    parts,
    biases,
    residual,
    members,
    arrivals,
    results,
    partial_sums,
    rows,
    inputs,
    outputs,
    pitches,
    sizes,
    row_tiles,
    output_tiles,
    form: tl.constexpr,
):
    """A workgroup computes one tile of one result, over its split of the depth.

    `parts`, `pitches` and `sizes` go by role and then by weight; `biases`, `results` and `outputs` by weight.
    The workgroups that read the same weights are neighbours, and so find them in the card's cache.
    """
    tile = tl.program_id(0)
    which, first_output = _weight_of(tile // row_tiles % output_tiles, outputs, len(results), form)
    width = pick(outputs, which)
    if members is not None:
        expert, targets, is_row = _rows_of_expert(members, rows, tile % row_tiles, form)
        if expert == form.experts:
            return
        sources = targets // form.shared_by
    else:
        expert = tile // (row_tiles * output_tiles) if form.is_stack else tile * 0
        own = tile % row_tiles * form.rows + tl.arange(0, form.rows)
        is_row = own < rows
        targets = expert * rows + own
        sources = expert * rows + tl.minimum(own, rows - 1)

    steps = tl.cdiv(inputs, form.depth)
    splits = tl.num_programs(1) if form.may_split else 1
    first_step, last_step = tl.program_id(1) * steps // splits, (tl.program_id(1) + 1) * steps // splits
    x_rows = x + sources.to(tl.int64)[:, None] * inputs
    shape: tl.constexpr = (form.outputs, form.rows) if form.weight_goes_first else (form.rows, form.outputs)
    sums, up_sums = tl.zeros(shape, tl.float32), tl.zeros(shape, tl.float32)
    for step in range(first_step, last_step):
        at = step * form.depth
        depths = at + tl.arange(0, form.depth)[None, :]
        x_tile = (
            tl.load(x_rows + depths, depths < inputs, 0) if form.is_depth_ragged else tl.load(x_rows + depths)
        )
        place = (first_output, at, width, inputs)
        sums = _add_product(sums, x_tile, (parts, pitches, sizes, which, expert), place, form)
        if form.activation != "":
            up_sums = _add_product(up_sums, x_tile, (parts, pitches, sizes, 1, expert), place, form)
    if form.weight_goes_first:
        total, up_total = tl.trans(sums), tl.trans(up_sums)
    else:
        total, up_total = sums, up_sums

    if form.may_split:
        if splits > 1:
            _leave_sums(partial_sums, total, 0, is_row, form)
            if form.activation != "":
                _leave_sums(partial_sums, up_total, 1, is_row, form)
            if not _is_last_to_arrive(arrivals + tile, splits):
                return
            total = _sum_of_splits(partial_sums, 0, is_row, form)
            if form.activation != "":
                up_total = _sum_of_splits(partial_sums, 1, is_row, form)

    columns = first_output + tl.arange(0, form.outputs)[None, :]
    if biases is not None:
        total += tl.load(pick(biases, which) + columns, columns < width, 0).to(tl.float32)
        if form.activation != "":
            up_total += tl.load(biases[1] + columns, columns < width, 0).to(tl.float32)
    if form.activation != "":
        total = _activated(total, form.activation) * up_total
    offsets, is_inside = targets.to(tl.int64)[:, None] * width + columns, is_row[:, None] & (columns < width)
    if residual is not None:
        total += tl.load(residual + offsets, is_inside, 0).to(tl.float32)
    tl.store(pick(results, which) + offsets, total, is_inside)


@triton.jit
def _weight_of(tile, outputs, count: tl.constexpr, form: tl.constexpr):
    """The weight that has this tile of outputs, and the tile's first output in it."""
    which = tile * 0
    for number in tl.static_range(count - 1):
        own = tl.cdiv(outputs[number], form.outputs)
        is_later = (which == number) & (tile >= own)
        which, tile = tl.where(is_later, number + 1, which), tl.where(is_later, tile - own, tile)
    return which, tile * form.outputs


@triton.jit
def _rows_of_expert(members, choices, tile, form: tl.constexpr):
    """Each expert's choices fill tiles of their own. Past the last of those, the expert is their number."""
    experts = tl.arange(0, form.padded_experts)
    counts = tl.load(members + experts * (choices + 1) + choices, experts < form.experts, 0)
    tiles = tl.cdiv(counts, form.rows)
    is_before = (tl.cumsum(tiles, 0) <= tile) & (experts < form.experts)
    expert = tl.sum(is_before.to(tl.int32), 0)
    own = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * form.rows + tl.arange(0, form.rows)
    is_row = own < tl.sum(tl.where(experts == expert, counts, 0), 0)
    return expert, tl.load(members + expert * (choices + 1) + own, is_row, 0), is_row


@triton.jit
def _add_product(sums, x_tile, weight, place, form: tl.constexpr):
    output, at, outputs, inputs = place
    tile = read_tile(weight, output, at, outputs, inputs, x_tile.dtype, form.weight)
    if form.weight.scales_products:
        return sums + tl.dot(tile, tl.trans(x_tile)) * read_scales(
            weight, output, at, outputs, inputs, form.weight
        )
    elif form.weight_goes_first:
        return tl.dot(tile, tl.trans(x_tile), sums)
    else:
        return tl.dot(x_tile, tl.trans(tile), sums)


@triton.jit
def _place_of_sums(partial_sums, split, half, form: tl.constexpr):
    halves: tl.constexpr = 2 if form.activation != "" else 1
    number = (tl.program_id(0) * tl.num_programs(1) + split) * halves + half
    rows = number * form.rows + tl.arange(0, form.rows)
    return partial_sums + rows[:, None] * form.outputs + tl.arange(0, form.outputs)[None, :]


@triton.jit
def _leave_sums(partial_sums, sums, half, is_row, form: tl.constexpr):
    tl.store(_place_of_sums(partial_sums, tl.program_id(1), half, form), sums, is_row[:, None])


@triton.jit
def _is_last_to_arrive(counter, count):
    """The last workgroup sees what the others stored before, and leaves the counter at zero again."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == count - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _sum_of_splits(partial_sums, half, is_row, form: tl.constexpr):
    """Always in the same order, so the bits do not depend on which workgroup came last."""
    total = tl.zeros((form.rows, form.outputs), tl.float32)
    for split in range(tl.num_programs(1)):
        place = _place_of_sums(partial_sums, split, half, form)
        total += tl.load(place, is_row[:, None], 0, cache_modifier=".cg")
    return total


@triton.jit
def _activated(x, name: tl.constexpr):
    if name == "silu":
        return x / (1 + tl.exp(-x))
    elif name == "gelu_tanh":
        return x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(name == "gelu")
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
