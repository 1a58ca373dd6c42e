"""The CPU's products as a module of their own, for weights of every layout."""

import json
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

from sharding import load_theta
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.module_builder import FLAGS
from sharding.compiler.kernels.cpu.launches import CpuKernels
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.calls import define_entry
from sharding.compiler.mlir import Code, Tensor
from tests.support.quantized import write_quantized

_ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
KEY = "model.layers.0.up_proj.weight"


@dataclass(frozen=True)
class Weight:
    scheme: str  # of `write_quantized`, or a dtype
    shape: tuple[int, int] = (104, 352)  # neither is a whole number of tiles
    transposed: bool = False
    group: int = 32
    seed: int = 0

    def load(self, folder):
        """Its lazy tensor, and the float32 matrix as [outputs, inputs]."""
        folder = folder / f"{self.scheme}-{self.shape}-{self.transposed}-{self.group}-{self.seed}"
        (folder / "source").mkdir(parents=True)
        matrix = torch.randn(self.shape, generator=torch.Generator().manual_seed(self.seed)) + 0.3
        save_file(
            {KEY: matrix.to(getattr(torch, self.scheme, torch.bfloat16))}, folder / "source/model.safetensors"
        )
        (folder / "source/config.json").write_text(json.dumps({"model_type": "llama"}))
        both = [folder / "source"] * 2
        if self.scheme not in _ELEMENTS:
            both = write_quantized(folder / "source", folder, self.scheme, group=self.group, block=(32, 32))
        stored, twin = (load_theta(it)[KEY] for it in both)
        numbers = twin.read().astype(np.float32)
        return stored, numbers.T if self.transposed else numbers


def stored_arrays(tensor):
    """Its parts as a module takes them."""
    arrays = {}
    for role, part in tensor.parts().items():
        shape = tensor.quantization.stored_shape(role, tensor.shape) if tensor.quantization else part.shape
        array = part.read().reshape(shape)
        arrays[role] = array if array.dtype.name in _ELEMENTS else array.view(f"i{array.itemsize}")
    return arrays


def parts_of(code, tensor, transposed):
    parts = {
        role: code.fresh_tensor(it.shape, _ELEMENTS.get(it.dtype.name, f"i{8 * it.itemsize}"))
        for role, it in stored_arrays(tensor).items()
    }
    return WeightParts(parts, tensor.shape, tensor.quantization, transposed)


def module_of(unit, flags, tensors, element):
    """Function `project<i>` takes x and the parts of tensor i. Each comes with whether it is transposed."""
    kernels, functions = CpuKernels(unit), []
    for number, (tensor, transposed) in enumerate(tensors):
        code = Code()
        rows = code.fresh("index")
        x = Tensor(code, code.fresh("").name, (rows, tensor.shape[not transposed]), element, "outside")
        code.line(f"{rows.name} = tensor.dim {x.name}, {code.index(0).name} : {x.type}")
        weight = parts_of(code, tensor, transposed)
        result = kernels.linear(x, weight)
        functions.append(define_entry(f"linear{number}", [x, *weight.parts.values()], [result], code))
    return _compiled(kernels, functions, flags)


def experts_module(unit, flags, tensor, experts):
    """Function `experts` takes x, a choice for each row, and the stacked parts of weights like this one."""
    kernels, code = CpuKernels(unit), Code()
    rows, one = code.fresh("index"), parts_of(code, tensor, False)
    x = Tensor(code, code.fresh("").name, (rows, tensor.shape[1]), "bf16", "outside")
    chosen = Tensor(code, code.fresh("").name, (rows,), "i32", "outside")
    code.line(f"{rows.name} = tensor.dim {x.name}, {code.index(0).name} : {x.type}")
    parts = {role: code.fresh_tensor((experts, *it.shape), it.element) for role, it in one.parts.items()}
    result = kernels.linear_by_expert(x, chosen, replace(one, parts=parts, shape=(experts, *one.shape)), 1)
    return _compiled(kernels, [define_entry("experts", [x, chosen, *parts.values()], [result], code)], flags)


def _compiled(kernels, functions, flags):
    source = "\n".join([kernels.definitions(), *functions]).encode()
    with Compiler(1) as compiler:
        return compiler.run(source, [*FLAGS, *flags], "products")


def activations(rows, inputs, dtype=ml_dtypes.bfloat16):
    """With one feature far larger than the others, as in real models."""
    x = np.random.default_rng(rows).standard_normal((rows, inputs))
    x[:, 5 % inputs] *= 100
    return x.astype(dtype)


def with_outliers(x):
    """With three features 10,000 times the rest in every other row, and as it is without those features."""
    ordinary, columns = x.astype(np.float32), [1, 2, -1]
    ordinary[::2, columns] = 0
    x = x.copy()
    x[::2, columns] = [10_000, -7_000, 12_000]
    return x, ordinary


def error_of(got, x, matrix):
    wanted = x.astype(np.float64) @ matrix.astype(np.float64).T
    return float(np.nan_to_num(np.abs(got - wanted).max() / np.abs(wanted).max(), nan=np.inf))
