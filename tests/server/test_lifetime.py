"""Starting, filling up, losing clients and ending."""

import shutil
import signal
import socket

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from tests.server.clients import ENDLESS, client_of, complaints_of, eventually, fetch, metrics, serving
from tests.support.bundles import exported
from tests.support.cli import SHARDC, shardc
from tests.support.processes import PATIENCE, free_port, started, torchrun, url_of


def test_a_full_server_refuses_and_clients_that_leave_make_room(bundle):
    with serving(bundle, "--max-requests", 128) as (server, client):
        assert {it.laddr.ip for it in server.net_connections("inet")} == {"127.0.0.1"}
        with client.completions.create(**ENDLESS, n=128, stream=True) as stream:
            next(stream)
            with pytest.raises(openai.RateLimitError, match="the server is full"):
                client.completions.create(**ENDLESS)
            assert metrics(client)["pages_used"] > 0
        eventually(lambda: metrics(client)["pages_used"] == 0)
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**ENDLESS, n=128, timeout=0.5)
        eventually(lambda: metrics(client)["pages_used"] == 0)
        assert metrics(client)["generations_total cancelled"] > 200
        assert client.completions.create(model="tiny", prompt="a", max_tokens=1).choices

        stream = client.completions.create(**ENDLESS, n=128, stream=True)
        server.send_signal(signal.SIGTERM)
        eventually(lambda: "draining" in fetch(client, "/health")[1])
        assert [fetch(client, path)[0] for path in ("/health", "models", "/metrics")] == [503, 503, 200]
        server.send_signal(signal.SIGINT)
        assert (server.wait(PATIENCE), complaints_of(server)) == (-signal.SIGINT, [])


def finishes_after_sigterm(client, process):
    with client.completions.create(
        **ENDLESS, n=2, stream=True, stream_options={"include_usage": True}
    ) as stream:
        next(stream)
        process.send_signal(signal.SIGTERM)
        return list(stream)[-1].usage.completion_tokens == 2 * 255


def test_sigterm_finishes_what_is_running(bundle):
    with serving(bundle) as (server, client):
        assert finishes_after_sigterm(client, server)
        assert (server.wait(PATIENCE), complaints_of(server)) == (143, [])


def test_under_torchrun_rank_0_listens_and_sigterm_finishes_what_is_running():
    bundle = exported("llama", pipeline=2)
    alone = shardc("run", bundle, "--prompt", "Hello", "--max-new-tokens", 8).stdout
    with (
        torchrun(2, "serve", bundle, "--port", 0, "--name", "tiny") as agent,
        client_of(url_of(agent)) as client,
    ):
        answer = client.completions.create(model="tiny", prompt="Hello", max_tokens=8, temperature=0, n=3)
        assert [it.text + "\n" for it in answer.choices] == [alone] * 3
        assert finishes_after_sigterm(client, agent)
        assert "error: " not in agent.communicate(timeout=PATIENCE)[1]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_dead_rank_ends_the_server_with_status_3(is_busy):
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [SHARDC, "serve", exported("llama", pipeline=2), "--port", 0, "--name", "tiny"]
    first, second = (started(*command, env=world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01")
    with first as leader, second as follower, client_of(url_of(leader)) as client:
        stream = client.completions.create(**ENDLESS, n=128 if is_busy else 1, stream=is_busy)
        follower.kill()
        assert leader.wait(PATIENCE) == 3
        assert complaints_of(leader) == ["error: torchrun's rank 1 (device 1) died"]
        if is_busy:
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            assert caught.value.body["type"] == "server_error"


def test_what_cannot_be_served_is_refused_before_loading(bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in [
            ([bundle, "--port", taken.getsockname()[1]], "Address already in use"),
            ([bundle, "--api-key", ""], "--api-key must be one word"),
            ([bundle, "--cors", "example.com"], "is not an origin"),
            ([bundle, "--chat-template", bundle / "none"], "cannot read"),
            ([bundle, "--chat-template", bundle / "manifest.json"], "is not a chat template"),
            ([exported("bert"), "--port", 0], "neither generates text nor gives `embeddings`"),
        ]:
            result = shardc("serve", *arguments)
            assert (result.exit_code, words in result.stderr, "loading" in result.stderr) == (2, True, False)


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_a_request_that_gives_nan_spoils_no_other(tmp_path, under_torchrun):
    bundle = exported("llama", pipeline=2)
    path = shutil.copytree(bundle.with_name("checkpoint"), tmp_path / "weights") / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][3] = np.nan
    save_file(weights, path, {"format": "pt"})
    arguments = ["serve", bundle, "--port", 0, "--name", "tiny", "--weights", path.parent]
    launched = (
        torchrun(2, *arguments, "--device", "local-sync") if under_torchrun else started(SHARDC, *arguments)
    )
    sound = ENDLESS | {"temperature": 0, "logit_bias": {"3": -100}}
    with launched as server, client_of(url_of(server)) as client:
        wanted = client.completions.create(**sound).choices[0].text
        beside = client.completions.create(**sound, stream=True)
        with pytest.raises(openai.InternalServerError, match="are not finite"):
            client.completions.create(model="tiny", prompt=[3] * 100)
        assert "".join(chunk.choices[0].text for chunk in beside) == wanted
        assert [it.text for it in client.completions.create(**sound, n=3).choices] == [wanted] * 3
