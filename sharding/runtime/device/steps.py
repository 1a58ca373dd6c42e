"""Calls of a module in which the arguments, the work and the results are one submission."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.bundle.archive import aligned
from sharding.runtime.device.hal import Growing, Hardware, element_type
from sharding.theta.layout import Array, DType

Invoke = Callable[..., Any]  # calls a module's function by its name, and gives the list of its results


@dataclass(frozen=True)
class _Result:
    shape: Sequence[int]
    dtype: DType
    start: int


class Steps:
    """A call like the last one submits the same commands again, which spares recording them."""

    def __init__(self, hardware: Hardware, invoke: Invoke, states: Sequence[Any]) -> None:
        self._invoke, self._states = invoke, states
        self._given, self._taken = Growing(hardware.on_host), Growing(hardware.on_host)
        self._arguments = defaultdict[int, Growing](lambda: Growing(hardware.on_device))
        self._repeatable: object = None
        self._results: list[_Result] = []
        self.before_submitting: Callable[[], object] = lambda: None

    def call(self, function: str, arrays: Sequence[Array], wanted: Sequence[DType]) -> list[Array]:
        """The first results, as many as there are `wanted` types."""
        *starts, size = accumulate((aligned(array.nbytes) for array in arrays), initial=0)
        given = self._given.of(size).map()
        for array, start in zip(arrays, starts, strict=True):
            np.ndarray(array.shape, array.dtype, given, start)[...] = array
        del given  # unmapping shows the bytes to the device
        form = (function, [array.shape for array in arrays], len(wanted))
        last, self._repeatable = self._repeatable, None
        if form == last:
            self._invoke("step_repeat")
            self._repeatable = form
        else:
            self._record(function, arrays, starts, wanted)
            self.before_submitting()
            self._repeatable = form if self._invoke("step_finish").get_variant(0) else None
        taken = self._taken.of(0).map()
        return [np.ndarray(it.shape, it.dtype, taken, it.start).copy() for it in self._results]

    def _copy(self, source: Any, start: int, target: Any, at: int, size: int) -> None:
        if size:
            self._invoke("step_copy", source, start, target, at, size)

    def _record(
        self, function: str, arrays: Sequence[Array], starts: Sequence[int], wanted: Sequence[DType]
    ) -> None:
        self._invoke("step_begin")
        views = []
        for place, (array, start) in enumerate(zip(arrays, starts, strict=True)):
            buffer = self._arguments[place].of(array.nbytes)
            self._copy(self._given.of(0), start, buffer, 0, array.nbytes)
            views.append(iree.HalBufferView(buffer, array.shape, element_type(array.dtype)))
        returned = self._invoke(function, *views, *self._states)
        results = [returned.get_as_object(at, iree.HalBufferView) for at in range(len(wanted))]
        *places, size = accumulate((aligned(view.byte_length) for view in results), initial=0)
        for view, place in zip(results, places, strict=True):
            self._copy(view.get_buffer(), 0, self._taken.of(size), place, view.byte_length)
        self._results = list(map(_Result, (view.shape for view in results), wanted, places))
