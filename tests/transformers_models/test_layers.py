"""A tiny model of each kind of layer, compiled for 2 x 2 devices or uneven ranks, against transformers."""

import json

import pytest

from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.stepping import largest_error
from tests.support.sweeps import swept
from tests.support.tiny_models import LARGEST, write_tiny

TWO_BY_TWO, THREE_RANKS = {"pipeline": 2, "tensor": 2}, {"tensor": 3}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [3.0, 4.0, 5.0, 6.0],
}


@pytest.mark.parametrize(
    ("model_type", "parallel"),
    [
        pytest.param("gpt_oss", THREE_RANKS, id="sinks, windows, biased and transposed experts"),
        swept("deepseek_v3", TWO_BY_TWO | {"experts": True}, id="latents, a grouped router"),
        swept("llama4_text", TWO_BY_TWO, id="chunks, layers without RoPE"),
        swept("gemma4_text", TWO_BY_TWO, id="caches that layers share"),
        pytest.param("bloom", THREE_RANKS, id="ALiBi, interleaved heads"),
        swept("qwen3_next", TWO_BY_TWO, id="gated delta nets"),
        swept("nemotron_h", TWO_BY_TWO, id="Mamba 2"),
        pytest.param("minimax_m3_vl", {"tensor": 2}, id="blocks that each head chooses, in a wrapper"),
        *(swept(it, parallel) for it in LARGEST for parallel in (TWO_BY_TWO, THREE_RANKS)),
        swept("jamba", THREE_RANKS, id="Mamba 1"),
        swept("lfm2", TWO_BY_TWO, id="short convolutions"),
    ],
)
def test_chunks_steps_and_rows_used_again(tmp_path, model_type, parallel):
    model = write_tiny(tmp_path / "model", model_type)
    bundle = export(tmp_path, "model", parallel=parallel)
    stages = json.loads((bundle / "manifest.json").read_text())["stages"]
    assert all(stage["imports"].count("comm.all_reduce") for stage in stages)
    assert largest_error(bundle, model) < 1e-4


@pytest.mark.sweep
def test_a_row_that_outgrows_its_short_frequencies_starts_over(tmp_path):
    model = write_tiny(
        tmp_path / "model", "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=16
    )
    bundle = export(tmp_path, "model", implementation="transformers")
    assert_generates_as_transformers(bundle, model, prompts_of(3, 13, 20))


@pytest.mark.sweep
def test_verify_and_upgrade_in_bfloat16(tmp_path):
    write_tiny(tmp_path / "model", "bamba")
    bundle = export(tmp_path, "model", parallel={"tensor": 2}, dtype="bfloat16")
    assert shardc("upgrade", bundle, "-o", tmp_path / "again").exit_code == 0
    for flags in ([], ["--reference", "transformers"]):
        result = shardc("verify", tmp_path / "again", *flags)
        assert result.exit_code == 0, result.output
