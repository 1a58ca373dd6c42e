import numpy as np

from tests.support.manual import blocks


def test_the_python_examples_run(save, monkeypatch):
    embedding = np.arange(64, dtype=np.float32).reshape(16, 4)
    monkeypatch.chdir(save({"model.embed_tokens.weight": embedding}, {"tie_word_embeddings": True}).parent)
    names = {}
    exec("\n".join(blocks("docs/python-api.md", "python")), names)
    np.testing.assert_array_equal(names["array"], embedding[:8])
