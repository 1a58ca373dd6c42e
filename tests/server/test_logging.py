"""What an operator sees: the log, the requests' ids, the live weights and the state of health."""

import json
import logging
import signal
import sys

import pytest

from sharding.errors import InputError
from sharding.runtime.server import logs, serving
from sharding.runtime.server.app import Policy
from tests.server.clients import KEY, client_of, fetch, metrics, opened
from tests.support.cli import SHARDC, shardc
from tests.support.processes import PATIENCE, free_port, started

SECRET = "a private matter of some length"
FORGED = 'a" status=200 \x7f'


def identity_of(bundle):
    return json.loads(shardc("inspect", bundle, "--json").stdout)["weights"]["identity"]


def test_a_life_in_json_with_a_template_of_the_operators(bundle, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("\ufeff{{ messages[0].content }}\r\n", "utf-8")
    options = ["--port", 0, "--name", "tiny", "--log-format", "json", "--chat-template", template]
    assert shardc("pack", bundle, "-o", packed := tmp_path / "packed").exit_code == 0
    with started(SHARDC, "serve", bundle, *options, "--api-key", KEY) as server:
        lines = [json.loads(server.stderr.readline())]
        while lines[-1]["event"] != "serving":
            lines.append(json.loads(server.stderr.readline()))
        with client_of(lines[-1]["url"]) as client:
            asked = {"model": "tiny", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
            first = client.chat.completions.create(**asked, extra_body={"ignore_eos": True})
            second = client.chat.completions.create(**asked, extra_headers={"X-Request-Id": "mine-1"})
            with opened(client, f"/{SECRET.replace(' ', '%0A')}", None, {"X-Request-Id": FORGED}) as response:
                assert (response.status, len(response.headers["X-Request-Id"])) == (404, 24)
            assert fetch(client, "completions", {}, {"Authorization": f"Bearer {KEY}2"})[0] == 401
            assert fetch(client, "/health")[0] == 200
            weights = client.models.retrieve("tiny").weights
            assert (weights, metrics(client)[f"model_info tiny {weights}"]) == (identity_of(packed), 1)
        server.send_signal(signal.SIGTERM)
        assert server.wait(PATIENCE) == 143
        lines += map(json.loads, server.stderr)
    events = ["listening", "loading", "loaded", "serving", *["request"] * 5, "draining", "stopped"]
    assert [line["event"] for line in lines] == events
    assert not any(word in json.dumps(lines) for word in ("private", KEY))
    one, two, *others = lines[4:9]
    assert (one["id"], two["id"], second._request_id) == (first._request_id, "mine-1", "mine-1")
    assert (one["prompt_tokens"], one["completion_tokens"], two["cached_tokens"]) == (len(SECRET), 3, 16)
    assert 0 < one["waiting_seconds"] < one["first_token_seconds"] < one["total_seconds"]
    assert [(it["route"], it["status"]) for it in (one, *others)] == [
        ("/v1/chat/completions", 200),
        ("other", 404),
        ("/v1/completions", 401),
        ("/v1/models/{name}", 200),
    ]


def test_as_text_a_clients_words_stay_within_their_field_and_line(capsys):
    with logs.logging_to_stderr(as_json=False):
        logs.log("request", id=FORGED + "\n", route="/v1/models", status=200, error=None)
        logs.log("warning", "a\nb\x1b", logging.WARNING)
        try:
            int(SECRET)
        except ValueError:
            logs.LOG.error("a bug", exc_info=sys.exc_info())
    request, warning, bug = capsys.readouterr().err.splitlines()
    assert request.split(" ", 1)[1] == r'request id="a\" status=200 \u007f\n" route=/v1/models status=200'
    assert warning == r"warning: a\nb\x1b"
    assert ("ValueError" in bug, "private" in bug) == (True, False)


def test_it_listens_and_answers_503_before_the_model_is_loaded():
    address, seen = serving.Address("127.0.0.1", int(free_port())), []

    def prepare():
        with client_of(f"http://127.0.0.1:{address.port}/v1") as client:
            seen.extend(fetch(client, path) for path in ("/health", "models", "/metrics"))
        raise InputError("there is no such bundle")

    with pytest.raises(InputError, match="no such bundle"):
        serving.serve(prepare, address, Policy("tiny", None, 8), None)
    assert [(status, '"loading"' in text) for status, text in seen] == [
        (503, True),
        (503, True),
        (200, False),
    ]
