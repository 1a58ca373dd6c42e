"""Every family through really compiled modules, against transformers."""

import itertools
import platform
import random

import pytest
import torch

from sharding import load_theta
from tests.support.bundles import export
from tests.support.checkpoints import FAMILIES, reference_hidden_state, write_checkpoint
from tests.support.cli import shardc
from tests.support.quantized import write_quantized
from tests.support.random_layouts import random_layout
from tests.support.running import assert_close, assert_generates_as_transformers, prompts_of, run_forward
from tests.support.sweeps import swept

# Lengths 1 and 2, one that crosses a page while it decodes, and one past every window and two pages.
PROMPTS = prompts_of(1, 2, 14, 37)
# 6 or 9 heads do not divide by 4 ranks.
LAYOUTS = {"1x1": {}, "1x2": {"tensor": 2}, "2x2": {"pipeline": 2, "tensor": 2}, "1x4": {"tensor": 4}}


def assert_matches_transformers(bundle, checkpoint, family, tolerance=1e-3):
    if family != "bert":
        assert_generates_as_transformers(bundle, checkpoint, PROMPTS, tolerance=tolerance)
        return
    for length in (1, 21):
        ids = torch.tensor(prompts_of(length, length))
        mask = (torch.arange(length) < torch.tensor([[length], [5]])).long()
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        assert_close(
            run_forward(bundle, inputs)["last_hidden_state"],
            reference_hidden_state(checkpoint, **inputs),
            tolerance,
        )


QUICK = {("llama", "1x1"), ("phi3", "1x4"), ("gemma3_text", "2x2"), ("bert", "2x2")}
QUICK |= {(it, "1x2") for it in ("qwen3", "gemma2", "gpt2", "mixtral")}


@pytest.mark.parametrize(
    ("family", "layout"), [it if it in QUICK else swept(*it) for it in itertools.product(FAMILIES, LAYOUTS)]
)
def test_family(tmp_path, family, layout):
    # 102 words fall to 4 ranks as unevenly as 6 heads do, so that each pair of ranks shares a compilation.
    checkpoint = write_checkpoint(tmp_path / "checkpoint", family, vocab_size=102)
    assert_matches_transformers(export(tmp_path, checkpoint, parallel=LAYOUTS[layout]), checkpoint, family)


def test_whole_experts_spread_unevenly(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "mixtral")
    bundle = export(tmp_path, checkpoint, parallel={"tensor": 3, "experts": True})
    assert_matches_transformers(bundle, checkpoint, "mixtral")


def test_longrope_switches_frequencies_as_a_row_grows(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]}
    checkpoint = write_checkpoint(
        tmp_path / "checkpoint", "phi3", rope_scaling=rope, original_max_position_embeddings=16
    )
    assert_matches_transformers(export(tmp_path, checkpoint), checkpoint, "phi3")


def test_a_long_prompt_keeps_its_rotary_angles(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "llama", max_position_embeddings=2048)
    assert_generates_as_transformers(export(tmp_path, checkpoint), checkpoint, prompts_of(1500), 2, 1e-4)


@pytest.mark.parametrize(
    "head_dim", [128, swept(256), 1048]
)  # Llama 3's, Gemma's, and one that narrows every tile
def test_wide_heads(tmp_path, head_dim):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "llama", head_dim=head_dim, num_hidden_layers=1)
    assert_matches_transformers(export(tmp_path, checkpoint), checkpoint, "llama")


@pytest.mark.parametrize(("family", "seed"), [("llama", 0), swept("gpt2", 5)])
def test_random_rules(tmp_path, family, seed):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", family)
    rules = random_layout(load_theta(checkpoint), 4, random.Random(seed))["rules"]
    assert_matches_transformers(
        export(tmp_path, checkpoint, parallel={"tensor": 2}, rules=rules), checkpoint, family
    )


@pytest.mark.parametrize(
    ("family", "stored", "dtype", "tolerance"),
    [
        swept("llama", "float16", "float32", 1e-3),
        ("qwen3", "bfloat16", "bfloat16", 5e-2),
        ("gpt2", "float32", "float16", 1e-2),
    ],
)
def test_dtypes(tmp_path, family, stored, dtype, tolerance):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", family, dtype=stored)
    bundle = export(tmp_path, checkpoint, dtype=dtype, parallel={"tensor": 2})
    assert_matches_transformers(bundle, checkpoint, family, tolerance)
    assert shardc("verify", bundle).exit_code == 0


@pytest.mark.parametrize(
    ("family", "scheme", "tensor"),
    [
        ("llama", "fp8-tensor", 1),
        swept("llama", "fp8-e5m2", 1),
        swept("llama", "ct-fp8-channel", 1),
        ("llama", "int8-asymmetric", 1),
        swept("llama", "int8-packed-asymmetric", 1),
        ("llama", "int4-group", 2),
        swept("phi3", "int4-asymmetric", 2),
        swept("mixtral", "fp8-block", 2),
    ],
)
def test_quantized(tmp_path, family, scheme, tensor):
    # Five groups across the MLP, which two ranks cannot share evenly.
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 80}
    source = write_checkpoint(tmp_path / "source", family, **sizes)
    quantized, expanded = write_quantized(source, tmp_path, scheme)
    assert_matches_transformers(export(tmp_path, quantized, parallel={"tensor": tensor}), expanded, family)


@pytest.mark.parametrize(("family", "tensor"), [swept("gemma2", 3), ("mixtral", 1), swept("bert", 1)])
def test_vulkan(tmp_path, family, tensor):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", family, dtype="bfloat16")
    bundle = export(tmp_path, checkpoint, target="vulkan:llvmpipe", parallel={"tensor": tensor})
    assert_matches_transformers(bundle, checkpoint, family)


def test_a_cpu_with_narrow_vectors(tmp_path):
    source = write_checkpoint(
        tmp_path / "source", "llama", hidden_size=96, num_attention_heads=6, intermediate_size=80
    )
    quantized, expanded = write_quantized(source, tmp_path, "int4-group")
    oldest = {"x86_64": "x86-64-v2"}.get(platform.machine(), "aarch64")
    assert_matches_transformers(export(tmp_path, quantized, target=f"cpu:{oldest}"), expanded, "llama")
