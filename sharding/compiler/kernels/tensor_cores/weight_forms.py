"""A weight's description as the form in which a Triton kernel reads its tiles."""

import math

from sharding.compiler.kernels.tensor_cores.forms import Axis, PartForm, WeightForm
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Size
from sharding.theta.formats import COLUMNS, ROWS


def is_ragged(size: Size, tile: int) -> bool:
    return not isinstance(size, int) or size % tile != 0


def form_of(
    weights: tuple[WeightParts, ...], outputs: int, depth: int, has_few_rows: bool, has_float8: bool
) -> WeightForm:
    """For weights that differ only in their number of outputs, and tiles of these sizes."""
    weight, quantization = weights[0], weights[0].quantization
    tiles = (depth, outputs) if weight.transposed else (outputs, depth)
    stride, first = weight.window or (0, 0)

    def axis_of(role: str, axis: int) -> Axis:
        part, tile = weight.part(role), tiles[axis]
        step = quantization.steps(role)[axis] if quantization else 1
        per_word = part.per_word if part.along == axis else 1
        starts_at = math.gcd(tile, stride, first) if axis == ROWS else tile  # a multiple of this
        shared = math.gcd(step * per_word, starts_at) if step else tile
        may_end_within = any(is_ragged(it.shape[axis - 2], tile) for it in weights)
        return Axis(tile, step, per_word, shared, may_end_within, role == "values" and 1 < per_word == shared)

    def part_of(role: str) -> PartForm:
        part = weight.part(role)
        is_in_order = list(part.fields) == sorted(part.fields)
        return PartForm(
            index=list(weight.parts).index(role),
            rows=axis_of(role, ROWS),
            columns=axis_of(role, COLUMNS),
            is_transposed=part.transposed,
            numbers=part.numbers,
            bits=part.bits,
            fields=0 if is_in_order else sum(field << 4 * place for place, field in enumerate(part.fields)),
            lacks=part.lacks,
        )

    parts = {role: part_of(role) for role in weight.parts}
    scale = parts.get("scale")
    is_one_scale = scale and (scale.rows if weight.transposed else scale.columns).shared == depth
    return WeightForm(
        values=parts["values"],
        scale=scale,
        zero_point=parts.get("zero_point"),
        groups=parts.get("groups"),
        global_scale=parts.get("global_scale"),
        group_count=quantization.groups if quantization else 0,
        middle=quantization.format.middle if quantization else 0,
        divides=bool(quantization and quantization.format.divides),
        scales_products=bool(has_few_rows and is_one_scale and "groups" not in parts),
        is_transposed=weight.transposed,
        window_stride=stride,
        window_first=first,
        has_float8=has_float8,
    )
