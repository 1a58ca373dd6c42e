import pytest
import torch

from tests.models.eager import int32, load_model, stepped_logits
from tests.support.checkpoints import DECODERS, reference_hidden_state, reference_logits, write_checkpoint

ROWS = [[(7 * i * i + 13 * row + i) % 101 for i in range(length)] for row, length in enumerate((37, 26))]
STEPS = [1, 18, 12, *[1] * 6]


@pytest.mark.parametrize("family", DECODERS)
def test_decoder_matches_transformers(tmp_path, family):
    write_checkpoint(tmp_path, family)
    expected = [reference_logits(tmp_path, row) for row in ROWS]
    for row, position, logits in stepped_logits(tmp_path, ROWS, STEPS):
        torch.testing.assert_close(logits, expected[row][position], atol=1e-4, rtol=0)


def test_bert_matches_transformers(tmp_path):
    write_checkpoint(tmp_path, "bert", tokenizer=True)
    inputs = {
        "input_ids": [ROWS[0][:9], ROWS[1][:9]],
        "attention_mask": [[1] * 9, [1] * 4 + [0] * 5],
        "token_type_ids": [[0] * 5 + [1] * 4, [0] * 9],
    }
    result = load_model(tmp_path)[0](*map(int32, inputs.values()))["last_hidden_state"]
    torch.testing.assert_close(result, reference_hidden_state(tmp_path, **inputs), atol=1e-4, rtol=0)
