"""A decoder's public functions: `step`, and its wrappers `prefill` and `decode`.

They only hand buffer views from one part of the step to the next, so each part is compiled once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sharding.bundle.manifest import Signature, TensorSpec
from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.lower.calls import (
    VIEW,
    call_inner,
    define_entry,
    define_inner,
    dimension,
    exported,
    imported,
    view_of,
)
from sharding.compiler.mlir import Code, Register, Size
from sharding.ir.batch import CHOICE_TYPES, OUTPUT_TYPES
from sharding.ir.functions import PADDED
from sharding.ir.graph import Graph, Value
from sharding.partition.step_parts import Head

Call = Callable[[Code, Sequence[Register]], list[Register]]  # writes a call of a part


@dataclass(frozen=True)
class Part:
    """An inner function over buffer views."""

    arguments: Sequence[Value]
    call: Call


@dataclass(frozen=True)
class StepProgram:
    """One rank's `step`, or its `draft`."""

    layers: Graph
    head: Head | None  # on the last stage
    arguments: Mapping[str, Value]  # the inputs of `layers` and of the head that the host gives, by name
    flat: Signature
    padded: Signature | None  # of `prefill` and `decode`, if it is what they wrap


class StepFunctions:
    """Writes the functions of one rank's step."""

    def __init__(
        self, name: str, program: StepProgram, states: int, define_part: Callable[[str, Graph, bool], Part]
    ) -> None:
        """`define_part` takes a name, a graph and whether the part also takes the device's states."""
        self._name, self._program, self._states = name, program, states
        self._layers = define_part(f"{name}_layers", program.layers, True)
        head = vars(program.head) if program.head else {}
        self._head = {part: define_part(f"{name}_{part}", graph, False) for part, graph in head.items()}

    def definitions(self, kernels: Kernels) -> list[str]:
        if not self._program.padded:
            return [self._flat()]
        arguments, results, body = self._padded(self._program.padded)
        call_inner(wrapper := body.sibling(), "padded", arguments, results)
        return [
            _define_flattening(kernels),
            define_inner("padded", arguments, results, body),
            self._flat(),
            *(define_entry(name, arguments, results, wrapper) for name in PADDED),
        ]

    def _begin(self, signature: Signature) -> tuple[Code, dict[str, Register], list[Register]]:
        code = Code()
        given = {spec.name: code.fresh(VIEW) for spec in signature.arguments}
        return code, given, [code.fresh(VIEW) for _ in range(self._states)]

    def _through_layers(
        self, code: Code, given: Mapping[str, Register], states: Sequence[Register]
    ) -> tuple[list[Register], Callable[[], Register]]:
        """Their results, and what then computes this rank's logits."""
        views = {value: given[name] for name, value in self._program.arguments.items()}
        results = self._layers.call(code, [*(views[it] for it in self._layers.arguments), *states])
        views.update(zip(self._program.layers.outputs, results, strict=True))

        def logits() -> Register:
            part = self._head["logits"]
            return part.call(code, [views[it] for it in part.arguments])[0]

        return results, logits

    def _flat(self) -> str:
        signature = self._program.flat
        code, given, states = self._begin(signature)
        results, logits = self._through_layers(code, given, states)

        def nothing(specs: Sequence[TensorSpec]) -> list[Register]:
            return [view_of(given["wanted"], [0, *map(int, it.shape[1:])], it.dtype) for it in specs]

        def unless_empty(
            name: str, specs: Sequence[TensorSpec], run: Callable[[], list[Register]]
        ) -> list[Register]:
            return code.choose(dimension(given[name], 0).compare("ne", 0), run, lambda: nothing(specs))

        of_head = signature.results[: len(OUTPUT_TYPES) + 1]

        def head() -> list[Register]:
            share, settings = logits(), [given[name] for name in CHOICE_TYPES if name != "kept"]
            chosen = self._head["choosing"].call(code, [share, *settings])
            whole = of_head[-1:]
            return chosen + unless_empty(
                "kept", whole, lambda: self._head["keeping"].call(code, [share, given["kept"]])
            )

        if self._head:
            results = unless_empty("wanted", of_head, head) + results[: len(signature.results) - len(of_head)]
        return define_entry(self._name, [*given.values(), *states], results, code)

    def _padded(self, signature: Signature) -> tuple[list[Register], list[Register], Code]:
        flat = self._program.flat
        code, given, states = self._begin(signature)
        rectangle = next(it for it in signature.arguments if "length" in it.shape)
        batch, length = (
            dimension(given[rectangle.name], rectangle.shape.index(it)) for it in ("batch", "length")
        )
        made = {name: code.fresh(VIEW) for name in _FLATTENED}
        total = given.get("total", given["start"])
        call_inner(
            code, "flatten", [batch, length, given["start"], given["count"], total], list(made.values())
        )
        padded_specs = {spec.name: spec for spec in signature.arguments}
        reshaped = {
            spec.name: _reshaped(given[spec.name], padded_specs[spec.name], spec, batch, length)
            for spec in flat.arguments
            if spec.name in given and spec.name not in made
        }
        results, logits = self._through_layers(code, reshaped | made, states)
        if self._head:
            results = self._head["keeping"].call(code, [logits(), made["kept"]])
        else:
            forms = zip(results, flat.results, signature.results, strict=True)
            results = [_reshaped(*form, batch, length) for form in forms]
        return [*given.values(), *states], results, code


def _reshaped(
    view: Register, old: TensorSpec, new: TensorSpec, batch: Register, length: Register
) -> Register:
    """Between a flat shape and its padded one. What follows the tokens' dimensions is the same in both."""
    if "length" not in (*old.shape, *new.shape):
        return view
    known: dict[int | str, Size] = {"batch": batch, "length": length, "step": batch * length}
    shape = [
        known[size]
        if size in known
        else size
        if isinstance(size, int)
        else dimension(view, old.shape.index(size))
        for size in new.shape
    ]
    return view_of(view, shape, new.dtype)


_FLATTENED = ("positions", "total", "offsets", "wanted", "kept")


def _define_flattening(kernels: Kernels) -> str:
    """The inputs of `step` that a padded rectangle implies."""
    code = Code()
    (batch, length), views = (code.fresh("index") for _ in range(2)), [code.fresh(VIEW) for _ in range(3)]
    start, count, total = (imported(view, [batch], "i32") for view in views)
    step = batch * length
    results = [code.fresh_tensor([size], "i32") for size in (step, step, batch, batch, batch)]

    def fill(kernel: Kernel, row: Register, token: Register) -> None:
        positions, totals, offsets, wanted, kept = map(kernel.buffer, results)
        first, last = row * kernel.size(length), kernel.buffer(count)[row,] - 1
        # Padding repeats a row's last position, so that it stays within any table of positions.
        positions[first + token,] = kernel.buffer(start)[row,] + token.cast("index_cast", "i32").min(last)
        totals[first + token,] = kernel.buffer(total)[row,]
        with kernel.code.when(token.compare("eq", 0)):
            offsets[row,] = first.cast("index_cast", "i32")
            wanted[row,] = first.cast("index_cast", "i32") + last
            kept[row,] = row.cast("index_cast", "i32")

    filled = kernels.for_each(Task("flatten", (batch, length), fill, results))
    return define_inner("flatten", [batch, length, *views], list(map(exported, filled)), code)
