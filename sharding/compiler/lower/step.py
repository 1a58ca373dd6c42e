"""A decoder's public functions: `step`, its wrappers `prefill` and `decode`, and `trunk` and `head`.

They only hand buffer views from one part of the step to the next, so each part is compiled once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from sharding.ir.functions import HEAD, PADDED, TRUNK
from sharding.ir.graph import Graph, Value
from sharding.partition.step_parts import Head

Call = Callable[[Code, Sequence[Register]], list[Register]]  # writes a call of a part


@dataclass(frozen=True)
class Part:
    """An inner function over buffer views."""

    arguments: Sequence[Value]
    call: Call

    def of(self, code: Code, views: Mapping[Value, Register]) -> Register:
        """Its one result."""
        return self.call(code, [views[it] for it in self.arguments])[0]


# It takes a name, a graph and whether the part also takes the device's states.
DefinePart = Callable[[str, Graph, bool], Part]


@dataclass(frozen=True)
class StepProgram:
    """One rank's `step`, or its `draft`."""

    layers: Graph
    head: Head | None  # on the last stage
    arguments: Mapping[str, Value]  # the inputs of `layers` and of the head that the host gives, by name
    flat: Signature
    padded: Signature | None  # of `prefill` and `decode`, if it is what they wrap
    trunk: Graph | None = None  # if the first stage shares the head


@dataclass(frozen=True)
class HeadProgram:
    """The first stage's `head`."""

    head: Head
    signature: Signature


class _HeadParts:
    def __init__(self, name: str, head: Head, define_part: DefinePart) -> None:
        self.logits, self._choosing, self.keeping = (
            define_part(f"{name}_{part}", graph, False) for part, graph in vars(head).items()
        )

    def outputs(
        self, code: Code, share: Register, given: Mapping[str, Register], whole: TensorSpec
    ) -> list[Register]:
        """From this rank's logits. `whole` describes the kept ones."""
        kept = given["kept"]
        chosen = self._choosing.call(code, [share, *(given[it] for it in CHOICE_TYPES if it != "kept")])
        return chosen + _unless_empty(kept, [whole], lambda: self.keeping.call(code, [share, kept]))


def _unless_empty(
    view: Register, results: Sequence[TensorSpec], run: Callable[[], list[Register]]
) -> list[Register]:
    def nothing() -> list[Register]:
        return [view_of(view, [0, *map(int, it.shape[1:])], it.dtype) for it in results]

    return view.code.choose(dimension(view, 0).compare("ne", 0), run, nothing)


def _begin(arguments: Iterable[TensorSpec], states: int) -> tuple[Code, dict[str, Register], list[Register]]:
    code = Code()
    return (
        code,
        {spec.name: code.fresh(VIEW) for spec in arguments},
        [code.fresh(VIEW) for _ in range(states)],
    )


def define_head(program: HeadProgram, states: int, define_part: DefinePart) -> str:
    parts, signature = _HeadParts(HEAD, program.head, define_part), program.signature
    code, given, caches = _begin(signature.arguments, states)
    (share,) = parts.logits.call(code, [given[signature.arguments[0].name]])
    results = parts.outputs(code, share, given, signature.results[-1])
    return define_entry(HEAD, [*given.values(), *caches], results, code)


class StepFunctions:
    """Writes the functions of one rank's step."""

    def __init__(self, name: str, program: StepProgram, states: int, define_part: DefinePart) -> None:
        self._name, self._program, self._states = name, program, states
        self._layers = define_part(f"{name}_layers", program.layers, True)
        self._head = program.head and _HeadParts(name, program.head, define_part)
        self._trunk = program.trunk and define_part(f"{name}_trunk", program.trunk, False)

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
            *([self._up_to_table(self._trunk)] if self._trunk else []),
        ]

    def _through_layers(
        self, code: Code, given: Mapping[str, Register], states: Sequence[Register]
    ) -> tuple[list[Register], dict[Value, Register]]:
        """Their results, and all that the head may read."""
        views = {value: given[name] for name, value in self._program.arguments.items()}
        results = self._layers.call(code, [*(views[it] for it in self._layers.arguments), *states])
        return results, views | dict(zip(self._program.layers.outputs, results, strict=True))

    def _flat(self) -> str:
        signature = self._program.flat
        code, given, states = _begin(signature.arguments, self._states)
        results, views = self._through_layers(code, given, states)
        if head := self._head:
            of_head = signature.results[: len(OUTPUT_TYPES) + 1]
            outputs = _unless_empty(
                given["wanted"],
                of_head,
                lambda: head.outputs(code, head.logits.of(code, views), given, of_head[-1]),
            )
            results = outputs + results[: len(signature.results) - len(of_head)]
        return define_entry(self._name, [*given.values(), *states], results, code)

    def _up_to_table(self, trunk: Part) -> str:
        arguments = (it for it in self._program.flat.arguments if it.name not in CHOICE_TYPES)
        code, given, states = _begin(arguments, self._states)
        _, views = self._through_layers(code, given, states)
        return define_entry(TRUNK, [*given.values(), *states], [trunk.of(code, views)], code)

    def _padded(self, signature: Signature) -> tuple[list[Register], list[Register], Code]:
        flat = self._program.flat
        code, given, states = _begin(signature.arguments, self._states)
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
        results, views = self._through_layers(code, reshaped | made, states)
        if self._head:
            results = self._head.keeping.call(code, [self._head.logits.of(code, views), made["kept"]])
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
