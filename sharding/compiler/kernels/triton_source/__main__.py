# mypy: ignore-errors
"""Compiles kernels with no card. It reads a pickled list of `Source`, and writes one of `Binary` to a file.

Triton's stages are called one by one, because a kernel has to change between them to suit IREE.
"""

import pickle
import re
import sys
from dataclasses import is_dataclass, replace
from importlib import import_module
from pathlib import Path

import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from sharding.compiler.kernels.tensor_cores.sources import Binary, Integer, Pointer, Source

# The first version of PTX that has all that Triton emits for a generation, and so suits the oldest driver.
_PTX_VERSIONS = {8: 81, 9: 81, 10: 88, 12: 88}


def function_of(source: Source):
    module, name = source.function.split(".")
    return getattr(import_module(f"sharding.compiler.kernels.triton_source.{module}"), name)


def _with_constexprs(form: object) -> object:
    """Triton takes a plain integer anywhere but in a shape."""
    if not is_dataclass(form):
        return form
    fields = vars(form).items()
    return replace(
        form, **{name: tl.constexpr(it) if type(it) is int else _with_constexprs(it) for name, it in fields}
    )


def _specialized(source: Source) -> ASTSource:
    constants, attributes = {}, {}

    def type_of(argument: object, path: tuple[int, ...]) -> object:
        match argument:
            case tuple():
                return tuple(type_of(it, (*path, number)) for number, it in enumerate(argument))
            case Pointer(element):
                attributes[path] = [["tt.divisibility", 16]]
                return f"*{element}"
            case Integer():
                return "i32"
        constants[path] = _with_constexprs(argument)
        return "constexpr"

    function, arguments = function_of(source), dict(source.arguments)
    signature = {name: type_of(arguments[name], (at,)) for at, name in enumerate(function.arg_names)}
    return ASTSource(function, signature, constants, attributes)


def _for_iree(code: str, source: Source, shared: int) -> str:
    """LLVM's text with the kernel's own name, and without the two pointers that Triton's launcher adds."""
    pointer = r", ptr addrspace\(1\)[^,%]*%(\d+)"
    found = re.search(rf"@{source.function.split('.')[1]}\((.*){pointer}{pointer}\)(.*{{\n)(  )?", code)
    kept, _, last, attributes, indent = found.groups()
    label = f"{int(last) + 1}:\n{indent}" if indent else ""  # without one, it counts on from the parameters
    code = code.replace(found[0], f"@{source.name}({kept}){attributes}{label}")
    if source.driver == "hip":  # IREE launches with no dynamic shared memory there
        dynamic = r"(@global_smem =) external (.*addrspace\(3\) global) \[0 x i8\]"
        code = re.sub(dynamic, rf"\1 internal \2 [{shared} x i8] undef", code)
    return code


def _compiled(source: Source, stages: int) -> Binary | None:
    """None if it needs more shared memory than the card has."""
    options = {"num_warps": source.warps, "num_stages": stages, "sanitize_overflow": False}
    if source.driver == "cuda":
        target = GPUTarget("cuda", int(source.architecture.removeprefix("sm_")), 32)
        options["ptx_version"], last_stages = _PTX_VERSIONS[target.arch // 10], ["ptx"]
    else:
        target = GPUTarget("hip", source.architecture, 64)
        options["matrix_instr_nonkdim"], last_stages = 16, ["amdgcn", "hsaco"]
    backend, context, kernel, passes = make_backend(target), ir.context(), _specialized(source), {}
    options = backend.parse_options(options)
    backend.add_stages(passes, options, kernel.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers, metadata = backend.get_codegen_implementation(options), {"target": target, **vars(options)}
    code = kernel.make_ir(target, options, helpers, backend.get_module_map(), context)
    for name in ("ttir", "ttgir", "llir"):
        code = passes[name](code, metadata)
    if (shared := metadata["shared"]) > source.shared_limit:
        return None
    assert not metadata.get("global_scratch_size")
    code = _for_iree(code, source, shared)
    for name in last_stages:
        code = passes[name](code, metadata)
    threads = metadata["num_warps"] * target.warp_size
    return Binary(code.encode(), threads, shared) if source.driver == "cuda" else Binary(code, threads, 0)


def compile_kernel(source: Source) -> Binary:
    for stages in range(source.stages, 0, -1):
        if binary := _compiled(source, stages):
            return binary
    sys.exit(f"error: {source.name} needs more than {source.shared_limit} bytes of shared memory")


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(list(map(compile_kernel, pickle.load(sys.stdin.buffer)))))
