"""A float weight as a quantized one, whose parts are computed as they are read."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Literal

import ml_dtypes
import numpy as np

from sharding.errors import InputError
from sharding.theta import rounding
from sharding.theta.casting import read_wide
from sharding.theta.dense import Tensor
from sharding.theta.derived import BLOCK, Box, DerivedStorage, Observer, in_parallel
from sharding.theta.formats import FORMATS, TRANSPOSED
from sharding.theta.layout import Array, DType, Shape, runs
from sharding.theta.placement import Range
from sharding.theta.quantization import Quantization
from sharding.theta.quantized import Quantized

Format = Literal["int8", "fp8", "int4"]

_KINDS = {"int8": "int8", "fp8": "float8_e4m3fn", "int4": "int4"}
_DTYPES: dict[str, dict[str, DType]] = {
    "int8": {"values": np.dtype(np.int8), "scale": np.dtype(ml_dtypes.bfloat16)},
    "fp8": {"values": np.dtype(ml_dtypes.float8_e4m3fn), "scale": np.dtype(np.float32)},
    "int4": {
        "values": np.dtype(np.int32),
        "scale": np.dtype(ml_dtypes.bfloat16),
        "zero_point": np.dtype(np.int32),
    },
}
_TRANSPOSED_OUTPUTS = 256  # are read at a time, so that each read of a row is long enough
_KEPT_BYTES = 192 << 20


@dataclass(frozen=True)
class QuantizeRecipe:
    format: Format
    group: int  # so many inputs of one output share a scale; 0 means all
    transposed: bool = False  # the weight is stored [inputs, outputs]
    gain: str | None = None  # the key of the norm's weight that scales its inputs
    gain_offset: float = 0  # what the norm adds to that


def part_key(key: str, role: str) -> str:
    return f"{key}:{role}"


def origin_of(key: str) -> str:
    """The weight's own key, for that of a part."""
    stem, _, role = key.rpartition(":")
    return stem if stem and role in FORMATS["int4"].parts else key


@dataclass
class _Grid:
    """The scales and zero points of a run of a matrix's inputs, for the outputs that are `known`."""

    scale: Array
    zero: Array
    known: Array
    served: dict[str, int]  # how many outputs of each part have been read
    lock: threading.Lock = field(default_factory=threading.Lock)
    nbytes: int = 0  # as last counted. The other outputs' pages are never touched


class _Grids:
    """The parts of a shard are read one by one. A grid is kept between them, so that it is searched once."""

    def __init__(self) -> None:
        self._lock, self._kept, self._nbytes = threading.Lock(), OrderedDict[object, _Grid](), 0

    def get(self, key: object, new: _Grid) -> _Grid:
        with self._lock:
            return self._kept.setdefault(key, new)

    def put_back(self, key: object, grid: _Grid) -> None:
        """It goes once every part has been read, or when it is the oldest and there is no room."""
        known = int(np.count_nonzero(grid.known))
        with self._lock:
            if key in self._kept:
                self._nbytes -= self._kept.pop(key).nbytes
            if min(grid.served.values()) < known:
                grid.nbytes = grid.known.nbytes + known * (grid.scale[0].nbytes + grid.zero[0].nbytes)
                self._kept[key] = grid
                self._nbytes += grid.nbytes
            while self._nbytes > _KEPT_BYTES:
                self._nbytes -= self._kept.popitem(last=False)[1].nbytes


_grids = _Grids()


class Quantizer:
    """Every part is laid out [outputs, inputs], whichever way the source lies."""

    def __init__(
        self, key: str, source: Tensor, recipe: QuantizeRecipe, gain: Tensor | None, observer: Observer
    ) -> None:
        self.key, self.source, self.recipe, self.gain, self.observer = key, source, recipe, gain, observer
        self._outputs, self._inputs = source.shape[:-3:-1] if recipe.transposed else source.shape[-2:]
        self._group = min(recipe.group or self._inputs, self._inputs)

    def quantized(self) -> Quantized:
        recipe, shape = self.recipe, self.source.shape
        kind, group = _KINDS[recipe.format], self._group % self._inputs
        encoding = (
            Quantization(kind + TRANSPOSED, (group, 1))
            if recipe.transposed
            else Quantization(kind, (1, group))
        )
        parts = (
            QuantizedPart(part_key(self.key, role), encoding.stored_shape(role, shape), dtype, self, role)
            for role, dtype in _DTYPES[recipe.format].items()
        )
        members = tuple((it.role, Tensor.whole(it)) for it in parts)
        return Quantized(self.key, shape, members[0][1].dtype, encoding, members)

    def fill(self, role: str, expert: tuple[int, ...], rows: Range, columns: Range, matrix: Array) -> None:
        """One matrix of a part. `rows` and `columns` count its stored elements."""
        group, format = self._group, self.recipe.format
        per_word, per_row = (8 if format == "int4" else 1), (8 if role == "zero_point" else 1)
        outputs = (rows[0] * per_row, min(rows[1] * per_row, self._outputs))
        step = per_word if role == "values" else group
        inputs = (
            columns[0] * step // group * group,
            min(-(-columns[1] * step // group) * group, self._inputs),
        )
        key = self, expert, inputs
        grid = _grids.get(key, self._new_grid(inputs))
        importance = self._importance(inputs)
        height = _TRANSPOSED_OUTPUTS if self.recipe.transposed else max(1, BLOCK // (inputs[1] - inputs[0]))
        width = max(1, BLOCK // height // group) * group if self.recipe.transposed else inputs[1] - inputs[0]

        def derive(run: Range) -> None:
            own = slice(outputs[0] + run[0], outputs[0] + run[1])
            is_known, values = grid.known[own].all(), []
            for start, stop in runs(inputs[1] - inputs[0], width) if role == "values" or not is_known else ():
                block = self._read(expert, (own.start, own.stop), (inputs[0] + start, inputs[0] + stop))
                at = own, slice(start // group, -(-stop // group))
                if not is_known:
                    grid.scale[at], grid.zero[at] = self._search(block, importance[at[1]])
                if role == "values":
                    values.append(rounding.rounded(block, format, grid.scale[at], grid.zero[at]))
            grid.known[own] = True
            if values:
                joined = np.concatenate(values, 1) if values[1:] else values[0]
                words = rounding.packed(joined) if format == "int4" else joined
                first = columns[0] - inputs[0] // per_word
                matrix[slice(*run)] = words[:, first : first + matrix.shape[1]]

        with grid.lock:
            in_parallel(derive, runs(outputs[1] - outputs[0], height))
            if role == "scale":
                matrix[...] = grid.scale[slice(*outputs)]
            elif role == "zero_point":
                matrix[...] = rounding.packed(grid.zero[slice(*outputs)].T).T
            grid.served[role] += outputs[1] - outputs[0]
            _grids.put_back(key, grid)

    def _new_grid(self, inputs: Range) -> _Grid:
        shape, dtypes = (
            (self._outputs, -((inputs[0] - inputs[1]) // self._group)),
            _DTYPES[self.recipe.format],
        )
        scale, zero = np.empty(shape, dtypes["scale"]), np.empty(shape, np.uint8)
        return _Grid(scale, zero, np.zeros(self._outputs, bool), dict.fromkeys(dtypes, 0))

    def _read(self, expert: tuple[int, ...], outputs: Range, inputs: Range) -> Array:
        """As [outputs, groups, group]. Zeros fill a short last group, and change nothing of it."""
        stacked = tuple((number, number + 1) for number in expert)
        box = (*stacked, inputs, outputs) if self.recipe.transposed else (*stacked, outputs, inputs)
        block = read_wide(self.source, box)
        block = block.reshape(block.shape[-2:])
        return self._in_groups(np.ascontiguousarray(block.T) if self.recipe.transposed else block)

    def _in_groups(self, matrix: Array) -> Array:
        if short := -matrix.shape[1] % self._group:
            matrix = np.pad(matrix, ((0, 0), (0, short)))
        return matrix.reshape(len(matrix), -1, self._group)

    def _importance(self, inputs: Range) -> Array:
        """How much an error in each input's weight counts, against the others of its group."""
        gain = np.ones(inputs[1] - inputs[0], np.float32)
        if self.gain is not None:
            gain = np.abs(read_wide(self.gain, (inputs,)) + np.float32(self.recipe.gain_offset))
        groups = np.nan_to_num(self._in_groups(gain[None])[0])
        groups /= np.maximum(groups.max(1, keepdims=True), np.finfo(np.float32).tiny)
        importance: Array = np.square(groups) + np.float32(2**-10)
        return importance

    def _search(self, block: Array, importance: Array) -> tuple[Array, Array | int]:
        largest = rounding.largest_of(block)
        if not largest.max() < 2.0**126:
            raise InputError(
                f"`{self.key}` holds NaN or infinity, so it cannot be quantized",
                hint="if the checkpoint is meant to be so, give this weight `none` in `quantize.rules`",
            )
        if self.recipe.format == "int4":
            return rounding.int4_grid(block, importance)
        return (rounding.int8_scale if self.recipe.format == "int8" else rounding.fp8_scale)(largest), 0


@dataclass(eq=False)
class QuantizedPart(DerivedStorage):
    key: str
    shape: Shape
    dtype: DType
    quantizer: Quantizer
    role: str

    def __post_init__(self) -> None:
        self.observer = self.quantizer.observer

    @property
    def origin(self) -> str:
        return self.quantizer.key

    @property
    def stored_keys(self) -> frozenset[str]:
        source, gain = self.quantizer.source, self.quantizer.gain
        return source.stored_keys if gain is None else source.stored_keys | gain.stored_keys

    def fill(self, box: Box, destination: Array) -> None:
        for place in product(*map(range, destination.shape[:-2])):
            expert = tuple(start + at for (start, _), at in zip(box, place, strict=False))
            self.quantizer.fill(self.role, expert, box[-2], box[-1], destination[place])


@dataclass(eq=False)
class Expanded(DerivedStorage):
    """A quantized weight's numbers in float32, for a model that takes only floats."""

    key: str
    shape: Shape
    dtype: DType
    observer: Observer
    weight: Quantized
    is_kept: bool  # in memory once it is derived, in its quantized form

    @property
    def stored_keys(self) -> frozenset[str]:
        return self.weight.stored_keys

    @cached_property
    def _kept(self) -> Quantized:
        return self.weight.clone()

    def fill(self, box: Box, destination: Array) -> None:
        view, index = self._kept if self.is_kept else self.weight, []
        for dim, (start, stop) in enumerate(box):
            granule = view.granule(dim)
            first = start // granule * granule
            view = view.cut(dim, [(first, min(-(-stop // granule) * granule, self.shape[dim]))])
            index.append(slice(start - first, stop - first))
        destination[...] = view.read()[tuple(index)]
