"""/v1/rerank in the shape of Jina and Cohere, for a cross-encoder with one logit."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from sharding.bundle.side_files import PROMPTS_FILE, SideFiles
from sharding.errors import InputError
from sharding.runtime.inputs.text_encoder import Row
from sharding.runtime.server.bodies import Body, KeptTokens
from sharding.runtime.server.encoders import Encoder
from sharding.theta.layout import Array

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


class _Document(Struct):
    text: str


class RerankBody(Body, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # all
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    truncate_prompt_tokens: KeptTokens | None = None

    @property
    def texts(self) -> list[str]:
        return [it if isinstance(it, str) else it.text for it in self.documents]


class Reranker:
    """Its scores are those of sentence-transformers' `CrossEncoder.predict`."""

    def __init__(self, files: SideFiles, encoder: Encoder) -> None:
        config = files.json("config.json")
        declared = (
            files.json(PROMPTS_FILE).get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        if (name := str(declared or "Sigmoid").rpartition(".")[2]) not in _ACTIVATIONS:
            hint = f"change it to torch.nn's {', '.join(_ACTIVATIONS)}"
            raise InputError(f"the activation `{declared}` of {files.location} is not implemented", hint=hint)
        self._activation, self.encoder = _ACTIVATIONS[name], encoder

    def rows_of(self, body: RerankBody) -> list[Row]:
        kept = body.truncate_prompt_tokens
        return [
            self.encoder.texts.encode_pair(
                body.query, text, f"document {number}", kept, body.max_tokens_per_doc
            )
            for number, text in enumerate(body.texts, start=1)
        ]

    def ranking(self, body: RerankBody, logits: list[Array]) -> list[dict[str, Any]]:
        given = np.concatenate(logits).astype(np.float64)
        scores, texts = self._activation(given).tolist(), body.texts
        return [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-given, kind="stable").tolist()[: body.top_n or None]
        ]
