"""How a CPU's matmuls are cut into workgroups."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sharding.compiler.kernels.buffer import Buffer
from sharding.compiler.kernels.cpu.activations import Activations, lay_out
from sharding.compiler.kernels.cpu.matmul import Matmul, many_rows
from sharding.compiler.kernels.cpu.outliers import reduced
from sharding.compiler.kernels.cpu.packing import PackedWeight, Packing, amx_packing, choose_packing
from sharding.compiler.kernels.cpu.panel import panel_width
from sharding.compiler.kernels.cpu.streams import LOWEST_TILE
from sharding.compiler.kernels.cpu.tiles import Turns
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.kernels.executable import Executables, Kernel, blocks
from sharding.compiler.kernels.formula import Formula
from sharding.compiler.kernels.interface import Kernels
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import ON_THE_DEVICE, Code, Register, Size, Tensor, static

ROWS_PER_WORKGROUP = 288  # a multiple of every tile's height
LEAST_WORKGROUPS = 16  # that a matmul aims at; with many cores it aims at two for each
OUTPUTS_PER_WORKGROUP = 256
CHOICES_PER_SCAN = 1024

# The number of the device's threads, which a module learns as it loads.
CORES = f"""util.global private @cores : index
util.initializer {{
  %device = stream.context.resolve {ON_THE_DEVICE} : !hal.device
  %known, %count = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency")
    : i1, i32 = 1 : i32
  %cores = arith.index_cast %count : i32 to index
  util.global.store %cores, @cores : index
  util.return
}}"""


@dataclass(frozen=True)
class Product:
    """The operands of one matmul. x is a tensor of rows, or a formula of any shape."""

    caller: Code
    x: Tensor | Formula
    weight: WeightParts
    rows: Size  # of the result
    element: str


class MatmulLaunches:
    def __init__(self, kernels: Kernels, unit: VectorUnit, executables: Executables) -> None:
        self._kernels, self._unit, self._executables = kernels, unit, executables

    def _packings(self, product: Product) -> tuple[Packing, Packing | None]:
        """For the vector units, and for AMX."""
        given = (self._unit, product.weight, product.x.element)
        return choose_packing(*given), amx_packing(*given)

    def linear(self, product: Product) -> Tensor:
        kernel, caller, (packing, paired) = Kernel(), product.caller, self._packings(product)
        rows, zero, one = map(caller.index, (product.rows, 0, 1))
        is_many = rows.compare("uge", many_rows(packing, bool(paired)))
        layouts: dict[Packing, Register | None] = {packing: None}
        if paired and paired != packing:
            layouts = {packing: zero.where(is_many, one), paired: one.where(is_many, zero)}
        granule = caller.index(panel_width(self._unit))
        if not product.weight.lies_by_outputs:
            granule = granule.where(is_many, self._unit.streams)
        aim = (caller.value("util.global.load immutable @cores : index", "index") * 2).max(LEAST_WORKGROUPS)
        matmul, results, workgroups = self._matmul(kernel, product, (), layouts, aim, granule)
        first, total = kernel.workgroup(1) * ROWS_PER_WORKGROUP, kernel.code.index(kernel.size(product.rows))
        turns = Turns((total - first).min(ROWS_PER_WORKGROUP), lambda at: (first + at,) * 2, True)
        matmul.multiply(turns, total)
        grid = (workgroups, blocks(product.rows, ROWS_PER_WORKGROUP))
        return self._executables.launch_many("linear", kernel, grid, results, results[1])[0]

    def linear_by_expert(self, product: Product, chosen: Tensor, shared_by: int) -> Tensor:
        """A workgroup gathers the rows that chose its expert, so an expert that none chose is never read.

        With fewer choices than experts, the first choice of each expert gets the workgroups.
        """
        kernel, caller, experts = Kernel(), product.caller, product.weight.shape[0]
        code, number, choices = kernel.code, kernel.workgroup(1), kernel.buffer(chosen)
        total = code.index(choices.shape[0])
        by_choice = total.compare("ult", code.index(kernel.size(experts)).min(CHOICES_PER_SCAN))
        expert = choices[number.min(total - 1),].to_index().max(0).where(by_choice, number)
        layouts: dict[Packing, Register | None] = dict.fromkeys(filter(None, self._packings(product)))
        rows = caller.index(product.rows)
        are_few = rows.compare("ult", caller.index(experts).min(CHOICES_PER_SCAN))
        aim = caller.index(LEAST_WORKGROUPS).where(are_few, max(1, 8 * LEAST_WORKGROUPS // static(experts)))
        width = caller.index(panel_width(self._unit))
        matmul, results, workgroups = self._matmul(kernel, product, (expert,), layouts, aim, width)
        own = kernel.scratch([CHOICES_PER_SCAN + self._unit.lanes], "i32")

        def note(state: list[Register]) -> list[Register]:
            """It passes over a whole vector of others' choices at once."""
            at, count = state
            lanes, wanted = self._unit.lanes, expert.cast("index_cast", choices.element)

            def hits() -> list[Register]:
                return [
                    reduced("or", choices.vector((at,), lanes).compare("eq", wanted).cast("extui", "i32"))
                ]

            (any_hit,) = code.choose(
                (at + lanes).compare("ule", total), hits, lambda: [code.constant(1, "i32")]
            )

            def note_one(choice: Register, found: list[Register]) -> list[Register]:
                own[found[0],] = choice.cast("index_cast", "i32")
                return [(found[0] + 1).where(choices[choice,].compare("eq", wanted), found[0])]

            end = (at + lanes).min(total)
            return [end, *code.loop(at, end.where(any_hit.compare("ne", 0), at), 1, note_one, [count])]

        def row_of(turn: Register) -> tuple[Register, Register]:
            return own[turn,].to_index() // shared_by, own[turn,].to_index()

        def take_rows(carried: list[Register]) -> list[Register]:
            """As many as the list holds, since each pass reads the weight again."""

            def goes_on(state: list[Register]) -> Register:
                return state[0].compare("ult", total) & state[1].compare("ult", CHOICES_PER_SCAN)

            last, count = code.repeat(goes_on, note, [carried[0], code.index(0)])
            is_own = own[0,].to_index().compare("eq", number).where(by_choice, 1)
            with code.when(is_own & count.compare("ne", 0)):
                matmul.multiply(Turns(count, row_of), count)
            return [last]

        code.repeat(lambda it: it[0].compare("ult", total), take_rows, [code.index(0)])
        grid = (workgroups, rows.where(are_few, experts))
        return self._executables.launch_many("experts", kernel, grid, results, results[1])[0]

    def _matmul(
        self,
        kernel: Kernel,
        product: Product,
        expert: tuple[Register, ...],
        layouts: dict[Packing, Register | None],
        aim: Register,
        granule: Register,
    ) -> tuple[Matmul, list[Tensor], Register]:
        """With its results, and how many workgroups share the outputs: about `aim`, in whole granules."""
        caller, weight, rows = product.caller, product.weight, product.rows
        outputs, width, (packing, paired) = (
            static(weight.outputs),
            panel_width(self._unit),
            self._packings(product),
        )
        # With its sizes as arguments, one kernel serves all weights of a format, which compiles sooner.
        sized = caller.index if outputs >= width and weight.window is None else int

        def of_any_length(tensor: Tensor, dims: Iterable[int]) -> Buffer:
            shape = list(tensor.shape)
            for dim in dims:
                shape[dim] = sized(static(shape[dim]))
                if dim == -1 and shape[dim] is shape[-2] and isinstance(shape[dim], Register):
                    # A square weight's sizes stay two arguments, or it would get a kernel of its own.
                    shape[dim] = caller.value(f"arith.constant {tensor.shape[dim]} : index", "index")
            return kernel.buffer(tensor, shape)

        laid_out = {}
        for own, tensors in zip(layouts, lay_out(self._kernels, caller, product.x, layouts), strict=True):
            buffers = list(map(of_any_length, tensors, ([0], [0], [0], [], [0])))
            laid_out[own] = Activations(own, buffers, kernel.size(sized(own.blocks)))
        parts = {role: of_any_length(part, (-2, -1)) for role, part in weight.parts.items()}
        results = [
            caller.fresh_tensor((rows, outputs), product.element),
            caller.fresh_tensor((rows, outputs + width + self._unit.lanes), "f32"),
        ]
        # As a result that nothing reads, the sums so far would get a place that differs between compilations.
        caller.line(f"{results[1].name} = flow.tensor.empty : {results[1].sized_type}")
        target, partial = (kernel.buffer(it, (rows, sized(static(it.shape[1])))) for it in results)
        share = (caller.index(outputs) // aim // granule * granule).max(granule).min(OUTPUTS_PER_WORKGROUP)
        block = kernel.code.index(kernel.size(share))
        first, end = kernel.workgroup(0) * block, kernel.code.index(target.shape[1])
        # The last workgroup takes the rest too, so that no two ever write the same output.
        last = end.where((first + block * 2).compare("ugt", end), first + block)
        words = PackedWeight(packing, weight, parts, expert, math.gcd(outputs, self._unit.lanes))
        x = laid_out[packing], laid_out[paired] if paired else None
        # Each height lengthens a compilation by a twentieth, which float32, the default, is spared.
        heights = range(4, 5) if product.x.element == "f32" else range(LOWEST_TILE, 6)
        matmul = Matmul(kernel, words, *x, target, partial, min(outputs, width), first, last, heights)
        return matmul, results, (caller.index(outputs) // share).max(1)
