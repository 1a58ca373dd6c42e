"""Whole models with the GPU's kernels and host code, as they are shipped, against transformers."""

import pytest
import transformers

from sharding.verify.unsharded import TOLERANCES
from tests.gpu.interpreted import card
from tests.support.bundles import export
from tests.support.quantized import write_quantized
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
        "num_hidden_layers": 2,
        "num_local_experts": 3,
        "num_experts_per_tok": 3,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek_v3": {"first_k_dense_replace": 2},
    "gemma4_text": {"num_experts": 3, "top_k_experts": 3},
    "llama4_text": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3},
}
# These tiny models magnify float16's rounding beyond the tolerance on a CPU too, so they run in float32 only.
ILL_CONDITIONED = ("qwen3_next", "jamba")


def cases(*quick):
    return [pytest.param(it, marks=[] if it in quick else pytest.mark.matrix) for it in KINDS]


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr("tests.support.stepping.load_pipeline", card().pipeline)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("model_type", cases())
def test_nvidias_plain_kernels_in_float32(tmp_path, model_type):
    model = write_tiny(tmp_path / "model", model_type)
    assert largest_error(export(tmp_path, "model", parallel=KINDS[model_type], target="a100"), model) < 1e-4


@pytest.mark.parametrize("model_type", cases())
def test_on_vulkan(tmp_path, model_type):
    model = write_tiny(tmp_path / "model", model_type)
    assert (
        largest_error(export(tmp_path, "model", parallel=KINDS[model_type], target="vulkan:llvmpipe"), model)
        < 1e-4
    )


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("target", "dtype", "model_type", "parallel"),
    [
        ("a100", "bfloat16", "qwen3", TWO),
        *(
            pytest.param(*it, marks=pytest.mark.matrix)
            for it in (
                ("h100", "bfloat16", "llama", ONE),
                ("rtx4090", "float16", "qwen2", ONE),
                ("t4", "float16", "bloom", TWO),
                *(
                    ("a100", "float16", kind, layout)
                    for kind, layout in KINDS.items()
                    if kind not in ILL_CONDITIONED
                ),
                *(("h100", "float16", kind, ONE) for kind in ("deepseek_v3", "qwen3_moe", "olmo2", "cohere")),
            )
        ),
    ],
)
def test_on_tensor_cores(tmp_path, target, dtype, model_type, parallel):
    model = write_tiny(tmp_path / "model", model_type, **ALL_EXPERTS.get(model_type, {}))
    bundle = export(tmp_path, "model", parallel=parallel, dtype=dtype, target=target)
    assert largest_error(bundle, model) < TOLERANCES[dtype]


@pytest.mark.matrix
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("scheme", ["int4-asymmetric", "fp8-block"])
def test_quantized_with_biases(tmp_path, scheme):
    """With zero points, q, k and v have more buffers than one kernel can take."""
    sizes = {"hidden_size": 192, "intermediate_size": 128}
    write_tiny(tmp_path / "source", "qwen2", **sizes)
    weights, twin = write_quantized(tmp_path / "source", tmp_path, scheme, group=32, block=(32, 32))
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype="float32")
    assert (
        largest_error(export(tmp_path, weights, dtype="float16", target="h100"), model)
        < TOLERANCES["float16"]
    )


@pytest.mark.matrix
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_a_cache_that_is_split_by_tokens(tmp_path, model_type):
    model = write_tiny(tmp_path / "model", model_type, **ALL_EXPERTS[model_type])
    bundle = export(tmp_path, "model", parallel=TWO | {"context": True}, dtype="float16", target="a100")
    assert largest_error(bundle, model) < TOLERANCES["float16"]
