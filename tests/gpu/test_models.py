"""Whole models with the GPU's kernels and host code, on the CPU and on Vulkan, against transformers."""

import pytest

from sharding.verify.compare import TOLERANCES
from tests.gpu.emulation import emulate
from tests.support.bundles import export
from tests.support.stepping import largest_error
from tests.support.tiny_models import write_tiny

ONE, TWO = {}, {"tensor": 2}
KINDS = {
    "gpt_oss": TWO,  # sinks, windows, biased and transposed experts
    "deepseek_v3": {"tensor": 2, "experts": True},  # latents, values narrower than keys
    "llama4_text": ONE,  # chunks
    "gemma2": {"pipeline": 2},  # soft caps
    "gemma4_text": ONE,  # caches that layers share
    "bloom": ONE,  # ALiBi
    "gpt2": ONE,  # transposed projections
    "qwen3_next": ONE,  # gated delta nets
    "nemotron_h": ONE,  # Mamba 2
    "jamba": ONE,  # Mamba 1
    "lfm2": ONE,  # short convolutions
}
# Rounding must not make a router choose otherwise.
ALL_EXPERTS = {
    "gpt_oss": {
        "num_local_experts": 3,
        "num_experts_per_tok": 3,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek_v3": {"first_k_dense_replace": 2},
}


def cases(*quick):
    return [pytest.param(it, marks=[] if it in quick else pytest.mark.matrix) for it in KINDS]


@pytest.mark.parametrize("model_type", cases())
def test_nvidias_kernels_in_float32(tmp_path, monkeypatch, model_type):
    model = write_tiny(tmp_path / "model", model_type)
    bundle = export(tmp_path, "model", parallel=KINDS[model_type], **emulate(monkeypatch, "h100"))
    assert largest_error(bundle, model) < 1e-4


@pytest.mark.parametrize("model_type", cases())
def test_on_vulkan(tmp_path, model_type):
    model = write_tiny(tmp_path / "model", model_type)
    assert (
        largest_error(export(tmp_path, "model", parallel=KINDS[model_type], target="vulkan:llvmpipe"), model)
        < 1e-4
    )


@pytest.mark.parametrize(
    ("card", "dtype", "model_type"),
    [
        ("h100", "bfloat16", "llama"),
        *(
            pytest.param(*it, marks=pytest.mark.matrix)
            for it in (
                ("mi300x", "bfloat16", "gpt_oss"),
                ("h100", "float16", "deepseek_v3"),
                ("t4", "float16", "bloom"),
            )
        ),
    ],
)
def test_on_tensor_cores_for_shardc_and_for_a_host_that_only_calls(
    tmp_path, monkeypatch, card, dtype, model_type
):
    model = write_tiny(tmp_path / "model", model_type, num_hidden_layers=2, **ALL_EXPERTS.get(model_type, {}))
    bundle = export(tmp_path, "model", parallel=TWO, dtype=dtype, **emulate(monkeypatch, card))
    error = largest_error(bundle, model)
    assert error < TOLERANCES[dtype]
    monkeypatch.setattr("sharding.runtime.device.loaded.Steps", lambda *_: None)
    assert largest_error(bundle, model) == error
