"""A sentence-transformers folder through the server, `run` and Python."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import sharding
from tests.server import strategies
from tests.server.clients import serving, serving_here
from tests.server.fuzzing import answer_to, fuzzed
from tests.support.bundles import export
from tests.support.checkpoints import reference_model, write_checkpoint
from tests.support.cli import shardc

TEXTS = ["a longer text than the others", "b", "the third", "four", "five is past the batch", "6"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("embeddings") / "checkpoint", "bert", tokenizer=True)
    steps = [
        {"type": f"sentence_transformers.models.{it}", "path": it}
        for it in ("Transformer", "Pooling", "Normalize")
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return export(folder.parent, "checkpoint", parallel={"pipeline": 2})


@pytest.fixture(scope="module")
def rows(bundle):
    return transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")(TEXTS).input_ids


@pytest.fixture(scope="module")
def wanted(bundle, rows):
    model = reference_model(bundle.parent / "checkpoint").requires_grad_(False)
    means = torch.cat([model(torch.tensor([row])).last_hidden_state.mean(1) for row in rows])
    return torch.nn.functional.normalize(means).numpy()


def test_the_server_gives_them_in_order(bundle, rows, wanted):
    with serving(bundle) as (_, client):
        for given, options in [
            (TEXTS, {}),
            (rows, {"encoding_format": "float"}),
            (TEXTS[0], {"dimensions": 48}),
        ]:
            found = client.embeddings.create(model="tiny", input=given, **options)
            count = 1 if isinstance(given, str) else len(given)
            np.testing.assert_allclose([it.embedding for it in found.data], wanted[:count], atol=1e-4)
            assert found.usage.prompt_tokens == sum(map(len, rows[:count]))
        for options, words in [
            ({"input": [5] * 257}, "`limits.context` of 256"),
            ({"input": "a" * 257, "extra_body": {"truncate": False}}, "`max_seq_length` of 256"),
            ({"input": "a", "extra_body": {"prompt_name": "querry"}}, "no prompt `querry`"),
            ({"input": ["a", ""]}, "input 2 has no tokens"),
            ({"input": [101]}, "indexes a table"),
            ({"input": [2**70]}, "must be a text or token ids"),
            ({"input": "a", "dimensions": 8}, "have 48 dimensions"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                client.embeddings.create(model="tiny", **options)
        with pytest.raises(openai.BadRequestError, match="generates no text"):
            client.completions.create(model="tiny", prompt="a")


@pytest.fixture(scope="module")
def client(bundle):
    with serving_here(bundle) as (_, client):
        yield client


@fuzzed(100, strategies.embeddings)
def test_any_body_gets_embeddings_or_a_4xx(client, body):
    answer_to(client, "embeddings", body)


def test_run_takes_more_prompts_than_the_batch(bundle, wanted, tmp_path):
    lines = "\n".join(map(json.dumps, TEXTS))
    result = shardc("run", bundle, "--prompts", "-", "--outputs", tmp_path / "out", stdin=lines)
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(load_file(tmp_path / "out")["embeddings"], wanted, atol=1e-4)


def test_python_calls_forward(bundle, rows, wanted):
    with sharding.load(bundle) as model:
        for ids in (rows[:1], torch.tensor(rows[:1])):
            np.testing.assert_allclose(model.forward(input_ids=ids)["embeddings"], wanted[:1], atol=1e-4)
        with pytest.raises(sharding.InputError, match="generates no tokens"):
            model.generate(["a"])
