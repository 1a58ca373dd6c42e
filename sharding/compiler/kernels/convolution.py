"""A convolution as a matmul, whose rows are the windows of x. IREE's own is thirty times slower."""

import math
from collections.abc import Sequence

from sharding.compiler.kernels.executable import Kernel
from sharding.compiler.kernels.interface import Kernels, Task
from sharding.compiler.kernels.weight_parts import WeightParts
from sharding.compiler.mlir import Register, Size, Tensor, static


def convolve(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sliding: Sequence[tuple[int, int, int]],
    shape: tuple[Size, ...],
) -> Tensor:
    """`sliding` has each dimension's stride, padding and dilation. Only the batch may be dynamic."""
    code, (batch, outputs, *extent), window = x.code, shape, list(map(static, weight.shape[1:]))
    width, result = math.prod(window), code.fresh_tensor(shape, x.element)
    windows = code.fresh_tensor((batch, *extent, width), x.element)

    def gather(kernel: Kernel, row: Register, *place: Register) -> None:
        channel, *taps = place[-1].unravel(window)
        wanted = [
            at * stride + tap * dilation - padding
            for at, tap, (stride, padding, dilation) in zip(place[:-1], taps, sliding, strict=True)
        ]
        inside = [at.max(0).min(static(size) - 1) for at, size in zip(wanted, x.shape[2:], strict=True)]
        value = kernel.buffer(x)[row, channel, *inside]
        for at, held in zip(wanted, inside, strict=True):
            value = value.where(at.compare("eq", held), 0)
        kernel.buffer(windows)[row, *place] = value

    (gathered,) = kernels.for_each(Task("windows", windows.shape, gather, [windows]))
    rows = code.reshape(gathered, (code.product(gathered.shape[:-1]), width))
    product = kernels.linear(rows, WeightParts.of(code.reshape(weight, (outputs, width))))
    by_place = code.reshape(product, (batch, *extent, outputs))

    def turn(kernel: Kernel, row: Register, output: Register, *place: Register) -> None:
        value = kernel.buffer(by_place)[row, *place, output]
        kernel.buffer(result)[row, output, *place] = value + kernel.buffer(bias)[output,] if bias else value

    return kernels.for_each(Task("channels_first", shape, turn, [result]))[0]
