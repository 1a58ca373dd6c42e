"""/v1/embeddings, for an encoder whose bundle gives `embeddings`."""

import base64
from typing import Any

import numpy as np

from sharding.runtime.inputs.text_encoder import Row
from sharding.runtime.server.bodies import EmbeddingBody, listed
from sharding.runtime.server.encoders import Encoder
from sharding.runtime.server.failures import Refusal
from sharding.theta.layout import Array


def rows_of(body: EmbeddingBody, encoder: Encoder) -> list[Row]:
    if body.dimensions not in (None, encoder.width):
        raise Refusal(f"this model's embeddings have {encoder.width} dimensions", "dimensions")
    return [
        encoder.texts.encode(
            given, f"input {number}", body.prompt_name, body.truncate, body.truncate_prompt_tokens
        )
        for number, given in enumerate(listed(body.input, "input"), start=1)
    ]


def entry_of(index: int, vector: Array, body: EmbeddingBody) -> dict[str, Any]:
    floats = vector.astype(np.dtype("<f4"))
    encoded = (
        base64.b64encode(floats.tobytes()).decode() if body.encoding_format == "base64" else floats.tolist()
    )
    return {"object": "embedding", "index": index, "embedding": encoded}
