"""Targets that compile without their hardware. `scripts/compile-matrix` runs the cases marked `matrix`."""

import json

import pytest

from sharding.bundle import open_bundle
from sharding.errors import InputError
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.device.threaded_stage import load_stage
from sharding.targets import all_targets
from tests.support.bundles import export, exported
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.cli import shardc
from tests.support.quantized import write_quantized
from tests.support.sparse import write_sparse_llama

# What a module of each kind holds: PTX, a code object for the chip, SPIR-V, Metal source, and Arm code.
MARKS = {
    "cuda:sm_90": b".target sm_80",
    "rocm:gfx942": b"amd-amdhsa-unknown-gfx942",
    "vulkan:rdna3": b"\x03\x02\x23\x07",
    "metal": b"#include <metal_stdlib>",
    "cpu:aarch64": b"embedded-elf-arm_64",
}
SAMPLE = {("llama", "metal")}  # the tests of tests/gpu compile for CUDA and ROCm
CASES = {(family, target) for family in FAMILIES for target in ("cuda:sm_90", "rocm:gfx942")} - SAMPLE


def assert_built_for(bundle, *targets):
    for stage, target in zip(
        json.loads((bundle / "manifest.json").read_text())["stages"], targets, strict=True
    ):
        assert stage["target"]["name"] == target
        for device in stage["devices"]:
            assert MARKS[target] in (bundle / device["module"]["name"]).read_bytes()


@pytest.mark.parametrize(
    ("family", "target"),
    [*sorted(SAMPLE), *(pytest.param(*it, marks=pytest.mark.matrix) for it in sorted(CASES))],
)
def test_family(tmp_path, family, target):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", family, dtype="bfloat16")
    assert_built_for(export(tmp_path, checkpoint, target=target), target)


def test_stages_may_differ_in_target(tmp_path):
    on_arm = {"layers": "0-1", "devices": [0, 1], "target": "cpu:aarch64"}  # two, for Arm's collectives
    stages = [on_arm, {"layers": "2-3", "devices": [2]}]
    bundle = export(
        tmp_path, write_checkpoint(tmp_path / "checkpoint", "llama"), target="h100", stages=stages
    )
    assert_built_for(bundle, "cpu:aarch64", "cuda:sm_90")


@pytest.mark.matrix
@pytest.mark.parametrize("scheme", ["fp8-block", "int4-asymmetric"])
@pytest.mark.parametrize("target", MARKS)
def test_quantized_in_bfloat16(tmp_path, target, scheme):
    source = write_checkpoint(tmp_path / "source", "mixtral", hidden_size=96, intermediate_size=64)
    quantized, _ = write_quantized(source, tmp_path, scheme)
    assert_built_for(export(tmp_path, quantized, target=target, dtype="bfloat16"), target)


@pytest.mark.matrix
@pytest.mark.parametrize("target", MARKS)
def test_smollm2_on_three_ranks(tmp_path, target):
    weights = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_built_for(export(tmp_path, weights, target=target, parallel={"tensor": 3}), target)


@pytest.mark.matrix
@pytest.mark.parametrize("target", [str(it) for it in all_targets() if it.kind != "cpu"])
def test_the_largest_tiles_fit_every_gpu(tmp_path, target):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 512, "num_key_value_heads": 4}
    weights = write_sparse_llama(tmp_path / "weights", layers=1, num_attention_heads=4, **sizes)
    bundle = export(tmp_path, weights, target=target, dtype="float16")
    has_mma = target.startswith("cuda") and int(target.removeprefix("cuda:sm_")) >= 80
    assert (b"mma.sync" in (bundle / "device0.vmfb").read_bytes()) == has_mma


@pytest.fixture
def small_llama(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_key_value_heads": 2}
    weights = write_sparse_llama(tmp_path / "weights", layers=2, num_attention_heads=2, **sizes)
    config = f"weights: {weights}\ntarget: h100\ndtype: bfloat16\nparallel: {{pipeline: 2}}\n"
    (tmp_path / "plan.yaml").write_text(config)

    def exported_as(name, *flags):
        result = shardc("export", tmp_path / "plan.yaml", "-o", tmp_path / name, *flags)
        assert result.exit_code == 0, result.output
        return result.output, (tmp_path / name / "device0.vmfb").read_bytes()

    return exported_as


@pytest.mark.matrix
def test_without_triton_the_plain_kernels_are_used_and_no_cache_mixes_the_two(small_llama, monkeypatch):
    output, module = small_llama("first")
    assert (b".target sm_90a" in module, "warning" in output) == (True, False)
    with monkeypatch.context() as patch:
        patch.setattr("sharding.compiler.iree.flags._triton_release", lambda: "")
        output, plain = small_llama("plain")
        assert small_llama("plain again", "--no-cache")[1] == plain
    assert (b"mma." in plain, output.count("warning"), "shardc[gpu]" in output) == (False, 1, True)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert small_llama("again", "--no-cache")[1] == module


def test_cards_with_the_same_compiler_flags_get_their_own_kernels(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_key_value_heads": 1}
    weights = write_sparse_llama(tmp_path / "weights", layers=1, num_attention_heads=1, **sizes)
    for target in ("h100", "a100"):
        module = (export(tmp_path, weights, target=target, dtype="bfloat16") / "device0.vmfb").read_bytes()
        assert (b".target sm_90a" in module) == (target == "h100")


def test_vulkan_refuses_tensors_that_32_bits_cannot_address(tmp_path):
    weights = write_sparse_llama(tmp_path / "weights", layers=1, vocab_size=2**19)
    (tmp_path / "large.yaml").write_text(f"weights: {weights}\ntarget: vulkan:rdna3\n")
    result = shardc("export", tmp_path / "large.yaml", "-o", tmp_path / "large")
    assert result.exit_code == 2
    assert (
        "embed_tokens.weight` would take 4.0 GiB, but on vulkan a tensor must be under 4 GiB" in result.output
    )
    bundle = open_bundle(exported(target="vulkan:llvmpipe"))
    refusal = pytest.raises(InputError, match=r"of device 0 would take .* must be under 4 GiB")
    with refusal, load_stage(bundle, 0, open_weights(bundle, None), {}, PoolSizes(2**24)):
        pass
