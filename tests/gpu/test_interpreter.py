"""The interpreter of PTX notices faults that are planted in a shipped kernel."""

import re

import pytest
import torch

from sharding.compiler.kernels.tensor_cores.sources import Binary
from sharding.compiler.kernels.weight_parts import WeightParts
from tests.gpu import single_kernels

pytestmark = pytest.mark.matrix

PLANTED = {
    "a wait too few": (r"cp\.async\.wait_group\s+[1-9]", "cp.async.wait_group 99", "wrong numbers"),
    "no barriers": (r"bar\.sync\s+0;", "", "race"),
    "a misaligned copy": (r"(cp\.async\.cg.*\+ )0( \], 0x10)", r"\g<1>2\2", "misaligned"),
    "a stray store": (r"(st\.global.*\+ )0 \]", r"\g<1>1073741824 ]", "outside the kernel's buffers"),
    "a transposed fragment": (r"(ldmatrix\S*x4)\.shared", r"\1.trans.shared", "wrong numbers"),
    "no counting of splits": (r"atom\.global\S+ (%\w+),.*;", r"mov.u32 \1, 99;", "wrong numbers"),
}


def multiply():
    x, weight = torch.randn(5, 1024).bfloat16(), torch.randn(64, 1024).bfloat16()
    call = single_kernels.compiled(
        "a100", lambda kernels, x, it: kernels.linear(x, WeightParts.of(it)), [x, weight], ["r"]
    )
    if not torch.allclose(call(x, weight), x.float() @ weight.float().T, atol=0.01):
        raise ValueError("wrong numbers")


def test_the_kernel_itself_is_right():
    multiply()


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    pattern, replacement, finding = PLANTED[fault]
    compiler = single_kernels.kernel_compiler()
    binaries = compiler.binaries

    def planted(binary):
        return Binary(
            re.sub(pattern, replacement, binary.image.decode()).encode(), binary.threads, binary.shared
        )

    monkeypatch.setattr(compiler, "binaries", lambda sources: list(map(planted, binaries(sources))))
    with pytest.raises((ValueError, RuntimeError), match=finding):
        multiply()
