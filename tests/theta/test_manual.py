import re
from pathlib import Path

import numpy as np

PAGE = Path(__file__).parents[2] / "docs" / "python-api.md"


def test_the_python_examples_run(save, monkeypatch):
    embedding = np.arange(64, dtype=np.float32).reshape(16, 4)
    monkeypatch.chdir(save({"model.embed_tokens.weight": embedding}, {"tie_word_embeddings": True}).parent)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    np.testing.assert_array_equal(names["array"], embedding[:8])
