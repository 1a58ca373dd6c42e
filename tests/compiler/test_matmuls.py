"""Each dot instruction's kernels against float64. One that this CPU lacks is replaced by its definition."""

from dataclasses import replace

import iree.runtime as iree
import ml_dtypes
import numpy as np
import pytest

from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.kernels.cpu.packing import choose_packing
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.compiler.mlir import Code
from sharding.compiler.stage_mlir import vector_unit_of
from sharding.runtime.device.hal import DeviceBinding, Hardware
from sharding.targets import parse_target
from tests.support.amx import AMX, on_x86, use_amx
from tests.support.matmuls import (
    Weight,
    activations,
    error_of,
    experts_module,
    module_of,
    parts_of,
    stored_arrays,
    with_outliers,
)
from tests.support.plain_instructions import use_plain_instructions

ROWS = (1, 3, 4, 5, 6, 7, 13, 40)  # a stream, small tiles of each height, and panels with a remainder
BFLOAT16 = [Weight("bfloat16"), Weight("bfloat16", (70, 354), True), Weight("fp8-block")]
INTEGERS = [
    Weight("int4-asymmetric"),
    Weight("int8-channel"),
    Weight("ct-nvfp4"),
    Weight("gptq"),
    Weight("awq"),
]
OTHERS = [Weight(it) for it in ("int4-group", "int8-packed-asymmetric", "ct-mxfp4", "gptq-2", "gptq-8")]
OTHERS += [Weight(it, (160, 96), True) for it in ("int4-group", "int8-group", "awq", "gptq", "ct-mxfp4")]
WIDE = (70, 2048)  # its blocks fold on every unit, and make several stretches
FOLDING = [Weight("int4-asymmetric", WIDE), Weight("int4-group", WIDE, group=128)]
OTHERS += [Weight(it, WIDE) for it in ("int4-group", "int8-channel", "int8-packed-asymmetric", "ct-mxfp4")]
OTHERS += [Weight("int4-asymmetric", WIDE, group=it) for it in (64, 256, 1024)]
ODD = [
    Weight("float32", (5, 7)),
    Weight("float16", (33, 41)),
    Weight("bfloat16", (3, 45), True),
    Weight("gptq-ordered"),
]
AVX512 = VectorUnit(16, 32, ("avx512bw", "avx512vnni", "avx512bf16"))
ZEN = replace(AVX512, is_amd=True)
AVX2, ARM = VectorUnit(8, 16, ("avx2",)), VectorUnit(4, 32, ("dotprod", "bf16"))
I8MM = VectorUnit(4, 32, ("dotprod", "i8mm"))


def allowed_error(weight, tensor):
    """With 16-bit x, FP8 is rounded to bfloat16 with its scale, and x to 16 bits for integer weights."""
    return 5e-3 if "fp8" in weight.scheme else 5e-4 if tensor.quantization else 2e-6


def caller_of(binary):
    hardware, instance = Hardware(DeviceBinding("local-sync", "")), iree.VmInstance()
    module = iree.VmModule.copy_buffer(instance, binary)
    context = iree.VmContext(instance, [iree.create_hal_module(instance, hardware.device), module])

    def call(name, *arrays):
        arguments, results = iree.VmVariantList(1), iree.VmVariantList(1)
        for array in arrays:
            arguments.push_ref(hardware.upload(array))
        context.invoke(module.lookup_function(name), arguments, results)
        return hardware.peek(results.get_as_object(0, iree.HalBufferView), np.dtype(np.float32)).copy()

    return call


def slow(*arguments, id):
    return pytest.param(*arguments, id=id, marks=pytest.mark.formats)


@pytest.mark.parametrize(
    ("unit", "weights", "dtype"),
    [
        pytest.param(None, BFLOAT16 + INTEGERS + FOLDING, ml_dtypes.bfloat16, id="this CPU"),
        pytest.param(None, ODD + INTEGERS[:1], np.float32, id="float32"),
        pytest.param(AVX512, BFLOAT16, ml_dtypes.bfloat16, id="AVX-512"),
        pytest.param(ZEN, BFLOAT16 + INTEGERS[:1], ml_dtypes.bfloat16, id="bf16 dot, four streams"),
        pytest.param(AVX2, INTEGERS[:1] + FOLDING[:1], np.float16, id="AVX2"),
        pytest.param(I8MM, INTEGERS[:2] + FOLDING[:1], ml_dtypes.bfloat16, id="i8mm"),
        pytest.param(AMX, BFLOAT16 + INTEGERS[::3], ml_dtypes.bfloat16, id="AMX", marks=on_x86),
        pytest.param(
            AMX,
            INTEGERS + OTHERS + ODD + [Weight("float16", (40, 66))],
            ml_dtypes.bfloat16,
            id="AMX, all",
            marks=[on_x86, pytest.mark.formats],
        ),
        slow(None, OTHERS, ml_dtypes.bfloat16, id="this CPU, other layouts"),
        slow(AVX512, INTEGERS + FOLDING, ml_dtypes.bfloat16, id="VNNI"),
        slow(AVX2, BFLOAT16 + INTEGERS + OTHERS, ml_dtypes.bfloat16, id="AVX2, all"),
        slow(ARM, BFLOAT16 + INTEGERS + OTHERS, ml_dtypes.bfloat16, id="dotprod and bf16"),
    ],
)
def test_products(tmp_path, monkeypatch, unit, weights, dtype):
    if unit is AMX:
        use_amx(monkeypatch)
    host = resolve_target(parse_target("cpu"))
    if unit and unit is not AMX:
        use_plain_instructions(monkeypatch)
    unit = unit or vector_unit_of(host)
    loaded, element = [it.load(tmp_path) for it in weights], {4: "f32"}.get(np.dtype(dtype).itemsize)
    tensors = [(tensor, it.transposed) for (tensor, _), it in zip(loaded, weights, strict=True)]
    call = caller_of(
        module_of(unit, host.flags, tensors, element or ("f16" if dtype is np.float16 else "bf16"))
    )

    def linear(number, x):
        return call(f"linear{number}", x, *stored_arrays(loaded[number][0]).values())

    for number, (weight, (tensor, exact)) in enumerate(zip(weights, loaded, strict=True)):
        is_by_integers = choose_packing(unit, parts_of(Code(), tensor, weight.transposed), "bf16").group
        least = 12 if is_by_integers else 5
        for rows in ROWS:
            x, matrix, allowed = (
                activations(rows, exact.shape[1], dtype),
                exact,
                allowed_error(weight, tensor),
            )
            if unit.has_amx and dtype is ml_dtypes.bfloat16 and rows >= least and exact.shape[1] % 2 == 0:
                matrix = exact.astype(dtype).astype(np.float32)  # AMX takes any weight in bfloat16
            error = error_of(linear(number, x), x, matrix)
            assert error < (2e-6 if element else allowed), (weight, rows)
            if tensor.quantization and "fp8" not in weight.scheme:
                # Outputs whose weights for the outliers are small must not drown, so the measure is the rest.
                x, ordinary = with_outliers(x)
                wanted = x.astype(np.float64) @ matrix.astype(np.float64).T
                error = np.abs(linear(number, x) - wanted).max() / np.abs(ordinary @ matrix.T).max()
                assert error < 2**-9, (weight, rows)


def test_experts_whose_blocks_fold(tmp_path):
    host, weight = resolve_target(parse_target("cpu")), FOLDING[0]
    tensors, matrices = zip(*(replace(weight, seed=it).load(tmp_path) for it in range(3)), strict=True)
    call = caller_of(experts_module(vector_unit_of(host), host.flags, tensors[0], len(tensors)))
    parts = map(np.stack, zip(*(stored_arrays(it).values() for it in tensors), strict=True))
    chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(3, dtype=np.int32), (2, 4, 11)))
    x = activations(len(chosen), weight.shape[1])
    got = call("experts", x, chosen, *parts)
    for expert, matrix in enumerate(matrices):
        own = chosen == expert
        assert error_of(got[own], x[own], matrix) < allowed_error(weight, tensors[expert])
