"""Seeded property tests of a server. scripts/fuzz-server sets the number of examples and the seed."""

import json
import os

from hypothesis import HealthCheck, event, given, seed, settings

from tests.server.clients import fetch


def fuzzed(examples, *inputs):
    count = int(os.environ.get("FUZZ_EXAMPLES", examples))
    chosen = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: seed(int(os.environ.get("FUZZ_SEED", 0)))(chosen(given(*inputs)(test)))


def answer_to(client, path, body, headers=None):
    """The document of a whole answer, if that is what comes."""
    status, text = fetch(client, path, body, headers)
    event(f"status {status}")
    if text.startswith("data: "):
        *events, last, _ = text.split("\n\n")
        documents = [json.loads(data.removeprefix("data: ")) for data in events]
        assert last == "data: [DONE]"
        assert all("choices" in found or found["error"]["type"] != "server_error" for found in documents)
        return None
    if status == 200:
        return json.loads(text)
    assert 400 <= status < 500, text
    assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    return None
