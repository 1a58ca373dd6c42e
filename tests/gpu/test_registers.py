"""The Triton kernels at the real sizes of other models and formats fit each card, with no spill."""

import pytest

from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.compiler.kernels.gpu.projection import Projection
from sharding.compiler.kernels.interface import Attending, Indexed, Whole
from sharding.compiler.kernels.tensor_cores.embedding import Embedded
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.lower.projection import ACTIVATIONS
from sharding.compiler.mlir import FLOAT8, Code
from sharding.ir.batch import Rows
from sharding.theta import Quantization
from tests.gpu.single_kernels import kernel_compiler
from tests.gpu.spills import spilled

pytestmark = pytest.mark.matrix


def gated(kind, block, elements, transposed=False):
    def launch(kernels, code):
        quantization, shape = Quantization(kind, block), (4096, 4096)
        parts = [
            {
                role: code.fresh_tensor(quantization.stored_shape(role, shape), it)
                for role, it in elements.items()
            }
            for _ in range(2)
        ]
        weights = tuple(WeightParts(it, shape, quantization, transposed) for it in parts)
        x = code.fresh_tensor([code.fresh("index"), 4096], "bf16")
        kernels.project(Projection(x, weights, "bf16", activation=ACTIVATIONS["silu"]))

    return launch


def paged(
    heads, kv_heads, width, value_width, planes=2, element="bf16", window=0, soft_cap=0.0, is_indexed=False
):
    def launch(kernels, code):
        step, batch = code.fresh("index"), code.fresh("index")
        queries = code.fresh_tensor([1, step, heads, width], "bf16")
        cache = code.fresh_tensor([code.fresh("index"), planes, kv_heads, 16, width], element)
        rows = Rows(*(code.fresh_tensor(it, "i32") for it in ([batch], [batch], [batch], [batch, step])))
        kv_head_of, group = code.fresh_tensor([heads], "i32"), heads // kv_heads
        if is_indexed:
            chosen = code.fresh_tensor([1, step, 1, 2048], "i32")
            kernels.attend_to_chosen(
                Indexed(queries, cache, rows, kv_head_of, chosen, 1, 0.1, 0, value_width, group)
            )
        else:
            how = Attending(0.1, window, 0, soft_cap, 0, value_width, None, None, group=group)
            kernels.attend(queries, cache, kv_head_of, rows, how)

    return launch


def encoder(kernels, code):
    length = code.fresh("index")
    tensors = (code.fresh_tensor([1, 16, length, 72], "bf16") for _ in range(3))
    kernels.attend_to_all(Whole(*tensors, code.fresh_tensor([1, 1, length, length], "i1"), 0.1))


def dense(kernels, code):
    weights = tuple(WeightParts.of(code.fresh_tensor([14336, 4096], "bf16")) for _ in range(2))
    x = code.fresh_tensor([code.fresh("index"), 4096], "bf16")
    kernels.project(Projection(x, weights, "bf16", activation=ACTIVATIONS["silu"]))


KINDS = {
    "Llama's MLP": dense,
    "Llama's attention": paged(32, 8, 128, 128),
    "Qwen3's attention": paged(32, 4, 128, 128),
    "int4": gated("int4", (1, 128), {"values": "i32", "scale": "bf16"}),
    "awq": gated("awq4", (1, 128), {"values": "i32", "scale": "f16", "zero_point": "i32"}),
    "gptq": gated("gptq4", (1, 128), {"values": "i32", "scale": "f16", "zero_point": "i32"}),
    "fp8 blocks": gated("float8_e4m3fn", (128, 128), {"values": "i8", "scale": "f32"}),
    "nvfp4": gated("nvfp4", (1, 16), {"values": "i8", "scale": "i8", "global_scale": "f32"}),
    "gpt-oss's mxfp4": gated("mxfp4_blocks", (32, 1), {"values": "i8", "scale": "i8"}, transposed=True),
    "Gemma 2": paged(16, 8, 256, 256, window=4096, soft_cap=50.0),
    "gpt-oss": paged(64, 8, 64, 64, window=128),
    "an FP8 cache": paged(32, 8, 128, 128, element=FLOAT8),
    "DeepSeek V3": paged(128, 1, 576, 512, planes=1),
    "DeepSeek V3.2": paged(128, 1, 576, 512, planes=1, is_indexed=True),
    "a vision tower": encoder,
}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_kernel_spills(kind, architecture):
    card = Card("hip" if "gfx" in architecture else "cuda", architecture)
    embedded = Embedded(card, FAMILIES[architecture], kernel_compiler())
    KINDS[kind](GpuKernels(card, embedded), Code())
    images = [binary.image for binary in kernel_compiler().binaries(embedded.sources)]
    assert spilled(b"\0".join(images), architecture) == {}
