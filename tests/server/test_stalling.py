"""Clients that are slow, silent, greedy or gone, and a device that fails under them."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from sharding.errors import ShardcError
from sharding.runtime.server import admission, chats, completions, connections, exchange, reply
from tests.server.clients import (
    client_of,
    complaints_of,
    connected,
    events_of,
    eventually,
    fetch,
    metrics,
    posted,
    response_on,
    serving_here,
)
from tests.support.cli import SHARDC
from tests.support.processes import PATIENCE, started, url_of

SHORT = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 255, "ignore_eos": True}
WORDY = LONG | {"n": 128, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def served(bundle):
    with serving_here(bundle) as both:
        yield both


@pytest.fixture
def client(served):
    return served[1]


def is_paused(client):
    state = metrics(client)
    return state["requests_waiting"] > state["requests_running"] == state["pages_used"] == 0


@pytest.mark.sweep
def test_a_client_that_stops_reading_pauses_its_own_answer_and_loses_nothing(client, monkeypatch):
    monkeypatch.setattr(reply, "MAX_BACKLOG", 8)
    body = WORDY | {"n": 6, "max_tokens": 150, "seed": 0, "frequency_penalty": 0.5}
    wanted = json.loads(fetch(client, "completions", body | {"stream": False, "logprobs": None})[1])[
        "choices"
    ]
    before = metrics(client)["generated_tokens_total"]
    with connected(client, posted(body)) as link:
        eventually(lambda: is_paused(client) and (time.sleep(0.2) or is_paused(client)))
        assert metrics(client)["generated_tokens_total"] - before < 6 * 150
        assert fetch(client, "completions", SHORT)[0] == 200
        pieces = [event["choices"][0] for event in events_of(response_on(link))]
    for choice in wanted:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert sum(len(piece["logprobs"]["tokens"]) for piece in own) == 150


def test_one_that_never_reads_again_is_dropped(client, monkeypatch):
    monkeypatch.setattr(connections, "WRITE_SECONDS", 0.2)
    before = metrics(client).get("generations_total cancelled", 0)
    with connected(client, posted(WORDY)):
        eventually(lambda: metrics(client).get("generations_total cancelled", 0) > before + 100)
        eventually(lambda: metrics(client)["requests_waiting"] == metrics(client)["pages_used"] == 0)


def test_choices_that_fill_the_batch_give_way_to_a_later_client_and_lose_nothing(served, client, monkeypatch):
    engine, batch = served[0]._model.service.engine, served[0]._model.service._batch
    asked = LONG | {"max_tokens": 100, "seed": 0, "n": batch}
    wanted = json.loads(fetch(client, "completions", asked)[1])["choices"]
    with monkeypatch.context() as patch:
        patch.setattr(engine, "step", lambda step=engine.step: time.sleep(0.2) or step())
        link = connected(client, posted(asked))
        eventually(lambda: metrics(client)["requests_running"] == batch)
        assert fetch(client, "completions", SHORT)[0] == 200
        state = metrics(client)
        assert state["requests_running"] + state["requests_waiting"] == batch
    with link:
        assert json.load(response_on(link))["choices"] == wanted


@pytest.mark.parametrize("data", [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET"])
def test_a_connection_without_a_whole_header_is_closed(client, monkeypatch, data):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.1)
    with connected(client, data) as link, link.makefile("rb") as answers:
        assert answers.read().count(b"200 OK") == data.count(b"/health")


def test_a_body_has_longer_than_a_header_and_then_gets_a_408(client, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    monkeypatch.setattr(exchange, "BODY_SECONDS", 1)
    with connected(client, posted(SHORT, missing=1)) as link:
        response = response_on(link)
        assert (response.status, b"did not arrive" in response.read()) == (408, True)
        assert link.recv(1) == b""


def test_heavy_preparation_is_limited_and_light_requests_pass_it(client, monkeypatch):
    entered, gate = [], threading.Event()

    def held(prompts, param, listed=completions.listed):
        if prompts == "heavy":
            entered.append(prompts)
            gate.wait(PATIENCE)
        return listed(prompts, param)

    monkeypatch.setattr(completions, "listed", held)
    heavy = SHORT | {"prompt": "heavy", "n": 20}
    with ThreadPoolExecutor(4) as clients:
        statuses = clients.map(lambda body: fetch(client, "completions", body)[0], [heavy] * 4)
        eventually(lambda: len(entered) == admission.THREADS)
        with connected(client, posted(heavy)):  # it leaves before its turn
            assert fetch(client, "completions", SHORT)[0] == 200
        assert fetch(client, "completions", SHORT)[0] == 200
        assert len(entered) == admission.THREADS
        gate.set()
        assert list(statuses) == [200] * 4
    assert len(entered) == 4


def test_images_are_prepared_one_request_at_a_time(client, monkeypatch):
    threads = set()
    monkeypatch.setattr(
        chats,
        "check_conversation",
        lambda *_: threads.add(threading.current_thread()) or time.sleep(0.1),
    )
    urls = ["data:;base64," + "A" * size for size in (4, 4, 2**17, 2**17)]
    bodies = [{"messages": [{"role": "user", "content": [{"image_url": url}]}]} for url in urls]
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda body: fetch(client, "chat/completions", body)[1], bodies))
    assert all("takes no images" in answer for answer in answers)
    assert len(threads) == 1


def test_the_loop_gets_a_turn_between_events_that_are_all_waiting():
    """Only then does it see a lost connection. Writes to one would fill the log with warnings."""
    turns, seen = [], []

    async def send(_message):
        seen.append(len(turns))
        asyncio.get_running_loop().call_soon(turns.append, None)

    async def stream():
        sender = exchange.Exchange({"type": "http"}, Mock(), send, Mock())
        for _ in range(3):
            await sender.send_event([b"{}"])

    asyncio.run(stream())
    assert seen == [0, 1, 2]


def test_when_a_device_fails_every_open_request_gets_an_error_body(bundle, monkeypatch):
    with serving_here(bundle) as (api, client), ExitStack() as links:
        requests = [posted(WORDY), posted(LONG | {"n": 128}), posted(SHORT, missing=1)]
        streamed, *whole = (links.enter_context(connected(client, data)) for data in requests)
        eventually(lambda: metrics(client)["requests_waiting"] > 200)
        monkeypatch.setattr(
            api._model.service.engine, "step", Mock(side_effect=ShardcError("device 1 failed"))
        )
        assert events_of(response_on(streamed))[-1]["error"]["message"] == "device 1 failed"
        for response in map(response_on, whole):
            assert (response.status, json.load(response)["error"]["message"]) == (500, "device 1 failed")


def test_few_files_and_stalled_clients_stop_neither_health_nor_sigterm(bundle):
    command = ["prlimit", "--nofile=512", SHARDC, "serve", bundle, "--port", 0, "--shutdown-timeout", 1]
    with started(*command) as server, client_of(url_of(server)) as client, ExitStack() as links:
        links.enter_context(connected(client, posted(WORDY)))
        eventually(lambda: is_paused(client))
        endless = links.enter_context(connected(client, posted(LONG | {"prompt": ["a"] * 8, "n": 128})))
        eventually(lambda: metrics(client)["requests_waiting"] > 1000)
        for number in range(600):
            newest = links.enter_context(connected(client, posted(SHORT, missing=1) if number % 2 else b""))
        assert fetch(client, "/health")[0] == 200
        assert server.num_fds() < 400
        server.send_signal(signal.SIGTERM)
        for response in map(response_on, (endless, newest)):
            assert (response.status, "shutting down" in json.load(response)["error"]["message"]) == (
                503,
                True,
            )
        assert (server.wait(connections.WRITE_SECONDS / 2), complaints_of(server)) == (143, [])
