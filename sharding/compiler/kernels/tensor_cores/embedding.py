"""Triton kernels as executables of a module, and their dispatches."""

from collections.abc import Mapping, Sequence

from sharding.compiler.kernels.gpu.cards import MOST_BUFFERS, Card
from sharding.compiler.kernels.tensor_cores.compiler import KernelCompiler
from sharding.compiler.kernels.tensor_cores.sources import Binary, Integer, Pointer, Source
from sharding.compiler.kernels.tensor_cores.tiles import Family, Schedule
from sharding.compiler.mlir import FLOAT8, ON_THE_DEVICE, Code, Register, Size, Tensor, names

ARRIVALS = 4096  # counters, of which a matmul that splits its depth needs one for each tile

_ELEMENTS = {"f32": "fp32", "f16": "fp16", "i1": "i8", FLOAT8: "i8"}
_TARGETS = {"cuda": '"cuda", "cuda-nvptx-fb"', "hip": '"rocm", "rocm-hsaco-fb"'}
_ARRIVALS = f"""util.global private @arrivals : !hal.buffer
util.initializer {{
  %zero = arith.constant 0 : i32
  %zeros = flow.tensor.splat %zero : tensor<{ARRIVALS}xi32>
  %buffer = hal.tensor.export %zeros : tensor<{ARRIVALS}xi32> -> !hal.buffer
  util.global.store %buffer, @arrivals : !hal.buffer
  util.return
}}"""


class Embedded:
    """A module's Triton kernels. They are compiled together, once the module's text is asked for."""

    def __init__(self, card: Card, family: Family, compiler: KernelCompiler) -> None:
        self._card, self.family, self._compiler = card, family, compiler
        self._layouts: dict[Source, str] = {}
        self._arrivals: dict[Code, Tensor] = {}

    def arrivals(self, code: Code) -> Tensor:
        """Zeros that live as long as the module. A kernel may count in them, if it leaves them as zeros.

        To IREE they are only read. That is safe because a card runs a module's kernels one after another.
        """
        if code not in self._arrivals:
            buffer = code.fresh("!hal.buffer")
            self._arrivals[code] = counters = code.fresh_tensor((ARRIVALS,), "i32")
            code.at_entry(f"{buffer.name} = util.global.load @arrivals : !hal.buffer")
            take = f"hal.tensor.import {ON_THE_DEVICE} {buffer.name} : !hal.buffer -> {counters.type}"
            code.at_entry(f"{counters.name} = {take}")
        return self._arrivals[code]

    def launch(
        self,
        label: str,
        function: str,
        arguments: Mapping[str, object],
        schedule: Schedule,
        grid: Sequence[Size],
        *,
        updated: Sequence[Tensor] = (),
        made: Sequence[Tensor] = (),
        wanted: Register | None = None,
    ) -> list[Tensor]:
        """Gives the tensors that it `updated` in place, and then those that it `made`.

        `arguments` has them all, in the order of the function's parameters.
        """
        tensors: list[Tensor] = []
        integers: list[Register] = []

        def described(argument: object) -> object:
            match argument:
                case tuple():
                    return tuple(map(described, argument))
                case Tensor():
                    tensors.append(argument)
                    return Pointer(_ELEMENTS.get(argument.element, argument.element))
                case Register():
                    integers.append(argument.cast("index_cast", "i32"))
                    return Integer()
            return argument

        card, results = self._card, [*updated, *made]
        source = Source(
            label,
            function,
            tuple((name, described(argument)) for name, argument in arguments.items()),
            schedule.warps,
            schedule.stages,
            card.driver,
            card.architecture,
            self.family.shared_bytes,
        )
        read = tensors[: -len(results)]
        assert tensors[len(read) :] == results
        assert len(tensors) <= MOST_BUFFERS
        flags = [", ReadOnly"] * len(read) + [""] * len(results)
        bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer{flag}>" for flag in flags)
        self._layouts[source] = f"#hal.pipeline.layout<constants = {len(integers)}, bindings = [{bindings}]>"

        code, operands = results[0].code, [*read, *updated]
        runs = code.index(code.product(grid)).compare("ne", 0)
        runs = runs & wanted if wanted else runs
        workload = names(
            code.index(size).where(runs, 0) for size in [*grid, 1, 1][:3]
        )  # IREE skips all zeros
        signature = ", ".join([*(it.type for it in integers), *(it.sized_type for it in operands)])
        returns = [f"{it.name} as {it.sized_type}" for it in updated] + [it.sized_type for it in made]
        given = [code.fresh_tensor(it.shape, it.element) for it in results]
        call = f"flow.dispatch @{source.name}::@{source.name}[{workload}]({names([*integers, *operands])})"
        code.line(f"{names(given)} = {call} : ({signature}) -> ({', '.join(returns)})")
        return given

    @property
    def sources(self) -> list[Source]:
        return list(self._layouts)

    def text(self) -> str:
        executables = map(self._executable, self.sources, self._compiler.binaries(self.sources))
        return "\n".join(["", _ARRIVALS if self._arrivals else "", *executables])

    def _executable(self, source: Source, binary: Binary) -> str:
        data = f'dense<"0x{binary.image.hex()}"> : vector<{len(binary.image)}xi8>'
        target = f"#hal.executable.target<{_TARGETS[source.driver]}>"
        image = f'#hal.executable.object<{{path = "{source.name}", data = {data}}}>'
        return f"""
"hal.executable.source"() <{{sym_name = "{source.name}", sym_visibility = "private",
    objects = #hal.executable.objects<{{{target} = [{image}]}}>}}> ({{
  "hal.executable.export"() <{{sym_name = "{source.name}", ordinal = 0 : index,
      layout = {self._layouts[source]},
      workgroup_size = [{binary.threads} : index, 1 : index, 1 : index],
      workgroup_local_memory = {binary.shared} : index}}> ({{
  ^bb0(%device: !hal.device, %x: index, %y: index, %z: index):
    hal.return %x, %y, %z : index, index, index
  }}, {{}}) : () -> ()
  "hal.executable.source_end"() : () -> ()
}}) : () -> ()"""
