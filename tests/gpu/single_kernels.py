"""One operation of the kernels as a module of its own, run on the CPU or on Vulkan."""

import iree.runtime as iree
import ml_dtypes
import numpy as np
import torch

from sharding.compiler import stage_mlir
from sharding.compiler.iree import one_submission
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.iree.module_builder import FLAGS
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.lower.calls import define_entry
from sharding.compiler.lower.function import ELEMENTS
from sharding.compiler.mlir import Code, Tensor
from sharding.runtime.device.hal import DeviceBinding, Hardware
from sharding.targets import parse_target
from tests.gpu.emulation import CARDS, Emulated, load_plugin


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return (tensor.view(torch.int8) if tensor.dtype == torch.uint8 else tensor).numpy()


def compiled(card, operation, examples, dynamic):
    """`operation(kernels, *tensors)` as a function of torch tensors, whose result is float32.

    `dynamic` names the first tensors' dynamic sizes, with a letter for each leading dimension.
    """
    on_vulkan, code, sizes, tensors = card == "vulkan", Code(), {}, []
    if not on_vulkan:
        load_plugin()
    if card == "cpu":
        kernels = CpuKernels(stage_mlir.vector_unit_of(resolve_target(parse_target("cpu"))))
    else:
        kernels = GpuKernels(Card("vulkan", "llvmpipe")) if on_vulkan else Emulated(CARDS[card])
    for example, letters in zip(examples, [*dynamic, *[""] * len(examples)], strict=False):
        letters, name = letters.ljust(example.ndim, "."), code.fresh("").name
        new = {it: code.fresh("index") for it in letters if it not in (".", *sizes)}
        sizes |= new
        shape = tuple(sizes.get(it, size) for it, size in zip(letters, example.shape, strict=True))
        tensors.append(Tensor(code, name, shape, ELEMENTS[example.dtype], "outside"))
        for letter, size in new.items():
            dim = code.index(letters.index(letter))
            code.line(f"{size.name} = tensor.dim {name}, {dim.name} : {tensors[-1].type}")
    result = operation(kernels, *tensors)
    source = kernels.definitions() + define_entry("main", tensors, [result], code)
    target = resolve_target(parse_target("vulkan:llvmpipe" if on_vulkan else "cpu")).record
    flags = [*FLAGS, *target.flags]
    with Compiler(1) as compiler:
        text = compiler.run(source.encode(), [*flags, *one_submission.FLAGS, "--compile-to=hal"], card)
        text = one_submission.in_one_submission(text, target.driver)
        binary = compiler.run(text, [*flags, "--compile-from=hal"], card)
    hardware, instance = (
        Hardware(DeviceBinding("vulkan" if on_vulkan else "local-sync", "")),
        iree.VmInstance(),
    )
    module = iree.VmModule.copy_buffer(instance, binary)
    context = iree.VmContext(instance, [iree.create_hal_module(instance, hardware.device), module])
    dtype = np.dtype({"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[result.element])

    def call(*given):
        arguments, results = iree.VmVariantList(len(given)), iree.VmVariantList(1)
        for tensor in given:
            arguments.push_ref(hardware.upload(to_numpy(tensor)))
        context.invoke(module.lookup_function("main"), arguments, results)
        return torch.tensor(
            hardware.peek(results.get_as_object(0, iree.HalBufferView), dtype).astype(np.float32)
        )

    return call
