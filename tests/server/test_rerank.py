"""A cross-encoder through the server, against sentence-transformers."""

import json

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from sharding.runtime.server.rerank import RerankBody, Reranker
from tests.runtime import tokenizer_files
from tests.runtime.test_text import files_in
from tests.server.clients import fetch, metrics, serving_here
from tests.support.bundles import export

QUERY = "the mill"
DOCUMENTS = ["the river ran past", "boat", "", "the boat ran past the mill " * 20, "river?", "mill mill"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerank") / "checkpoint"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "river", "ran", "past", "mill", "boat"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=64, num_labels=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer({word: id for id, word in enumerate(words)}).save_pretrained(folder)
    tokenizer_files.amend(folder, model_max_length=64)
    return folder


def test_documents_are_ranked_by_the_librarys_scores(folder):
    library = CrossEncoder(str(folder))
    wanted = library.predict([(QUERY, it) for it in DOCUMENTS]).tolist()
    order = sorted(range(len(wanted)), key=lambda index: -wanted[index])
    with serving_here(export(folder.parent, "checkpoint", limits={"batch": 4})) as (_, client):

        def ranked(path="rerank", **asked):
            return json.loads(fetch(client, path, {"query": QUERY, "documents": DOCUMENTS, **asked})[1])[
                "results"
            ]

        found = ranked()
        assert [(it["index"], it["document"]["text"]) for it in found] == [
            (at, DOCUMENTS[at]) for at in order
        ]
        assert [it["relevance_score"] for it in found] == pytest.approx(sorted(wanted)[::-1], abs=1e-4)
        objects = [{"text": it} for it in DOCUMENTS]
        best = ranked("/v2/rerank", documents=objects, top_n=2, return_documents=False)
        assert best == [{key: it[key] for key in ("index", "relevance_score")} for it in found[:2]]
        (cut,) = ranked(documents=DOCUMENTS[3:4], max_tokens_per_doc=2)
        assert cut["relevance_score"] == pytest.approx(library.predict((QUERY, "the boat")), abs=1e-4)
        assert metrics(client)["request_seconds_count /v1/rerank"] == 2
        assert len(json.loads(fetch(client, "/tokenize", {"prompt": DOCUMENTS[3]})[1])["tokens"]) == 122
        for path, body, words in [
            ("rerank", {"query": "a", "documents": []}, "length >= 1"),
            ("rerank", {"query": "a", "documents": ["b"] * 2049}, "takes 2048 at a time"),
            (
                "rerank",
                {"query": "a" * 10**4, "documents": ["b"] * 1000},
                "characters of `documents` are past",
            ),
            ("embeddings", {"input": "a"}, "it answers /v1/rerank"),
        ]:
            status, text = fetch(client, path, body)
            assert (status, words in text) == (400, True), text


def test_the_activation_is_the_one_that_the_checkpoint_declares(tmp_path):
    declared = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    (tmp_path / "config.json").write_text(json.dumps(declared))
    ranking = Reranker(files_in(tmp_path), None).ranking(RerankBody(query="", documents=["a"]), [[-7.5]])
    assert ranking[0]["relevance_score"] == -7.5
