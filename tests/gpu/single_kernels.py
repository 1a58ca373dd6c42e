"""One operation of the kernels as a module of its own, run on the CPU, on Vulkan or on an interpreter."""

from dataclasses import replace
from functools import cache, partial
from importlib import metadata

import ml_dtypes
import numpy as np
import torch

from sharding.cache import CompileCache
from sharding.compiler import stage_mlir
from sharding.compiler.iree import one_submission
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.iree.module_builder import FLAGS
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.tensor_cores.compiler import KernelCompiler
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES
from sharding.compiler.lower.calls import define_entry
from sharding.compiler.lower.function import ELEMENTS
from sharding.compiler.mlir import Code, Tensor
from sharding.targets import parse_target
from tests.gpu import interpreted

# Their Triton kernels run in Triton's interpreter, which has no bfloat16, beside an A100's plain kernels.
IN_TRITON = ("b200", "mi300x")
MULTIPROCESSORS = 6  # so that few rows already get the large tiles
_DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return (tensor.view(torch.int8) if tensor.dtype in (torch.uint8, torch.float8_e4m3fn) else tensor).numpy()


@cache
def kernel_compiler():
    return KernelCompiler(metadata.version("triton"), CompileCache())


def kernels_for(card):
    """With the target that they are compiled for."""
    machine = resolve_target(parse_target({"vulkan": "vulkan:llvmpipe"}.get(card, card)))
    if machine.is_cpu:
        return CpuKernels(stage_mlir.vector_unit_of(machine)), machine.record
    own, compiler = Card(machine.record.driver, machine.record.architecture), kernel_compiler()
    if not machine.triton:
        return GpuKernels(own), machine.record
    family = replace(FAMILIES[own.architecture], multiprocessors=MULTIPROCESSORS)
    if card in IN_TRITON:
        own, compiler, machine = (
            Card("cuda", "sm_80"),
            interpreted.StubCompiler(),
            resolve_target(parse_target("a100")),
        )
    return GpuKernels(own, Embedded(own, family, compiler)), machine.record


def module_of(kernels, target, operation, examples, dynamic):
    """Its `main` is `operation(kernels, *tensors)`. It also gives the element types of the results.

    `dynamic` names the first tensors' dynamic sizes, with a letter for each leading dimension.
    """
    code, sizes, tensors = Code(), {}, []
    for example, letters in zip(examples, [*dynamic, *[""] * len(examples)], strict=False):
        letters, name = letters.ljust(example.ndim, "."), code.fresh("").name
        new = {it: code.fresh("index") for it in letters if it not in (".", *sizes)}
        sizes |= new
        shape = tuple(sizes.get(it, size) for it, size in zip(letters, example.shape, strict=True))
        tensors.append(Tensor(code, name, shape, ELEMENTS[example.dtype], "outside"))
        for letter, size in new.items():
            dim = code.index(letters.index(letter))
            code.line(f"{size.name} = tensor.dim {name}, {dim.name} : {tensors[-1].type}")
    results = operation(kernels, *tensors)
    results = results if isinstance(results, list) else [results]
    source, flags = (
        kernels.definitions() + "\n" + define_entry("main", tensors, results, code),
        [*FLAGS, *target.flags],
    )
    with Compiler(1) as compiler:
        text = compiler.run(source.encode(), [*flags, *one_submission.FLAGS, "--compile-to=hal"], target.name)
        text = one_submission.in_one_submission(text, target.driver)
        return compiler.run(text, [*flags, "--compile-from=hal"], target.name), [it.element for it in results]


def compiled(card, operation, examples, dynamic):
    """The operation as a function of torch tensors. Its results are float32, and side by side."""
    kernels, target = kernels_for(card)
    binary, elements = module_of(kernels, target, operation, examples, dynamic)
    run = partial(interpreted.run_module, binary, target.driver, [np.dtype(_DTYPES[it]) for it in elements])

    def call(*given):
        arrays = list(map(to_numpy, given))
        results = interpreted.card().call(run, arrays) if target.driver == "cuda" else run(arrays)
        return torch.cat([torch.tensor(it.astype(np.float32)) for it in results], -1)

    return call
