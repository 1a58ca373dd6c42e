"""Far positions magnify any difference in the frequencies, which the tiny models never reach."""

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from sharding.frontends.builtin.rotary import Rotary
from sharding.frontends.builtin.settings import read_settings

LLAMA_3_1 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN_2_5 = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("scaling", [{}, LLAMA_3_1, QWEN_2_5], ids=["default", "llama3", "yarn"])
def test_angles_at_the_end_of_a_long_context(scaling):
    config = {"max_position_embeddings": 131072, "rope_parameters": {"rope_theta": 5e5, **scaling}}
    settings = read_settings({"model_type": "llama", **config})
    positions = torch.tensor([[0, 8191, 131071]], dtype=torch.int32)
    reference = LlamaRotaryEmbedding(transformers.LlamaConfig(**config))(torch.zeros(1), positions)
    tables = Rotary(settings.rope_parameters, settings.head_dim)(positions[0], None)
    for table, expected in zip(tables, reference, strict=True):
        torch.testing.assert_close(table.squeeze(2), expected.chunk(2, -1)[0], atol=1e-4, rtol=0)
