"""A real server, and OpenAI's own client for it."""

import http.client
import json
import re
import signal
import socket
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from sharding.bundle import open_bundle
from sharding.runtime.distributed.stopping import Stopping
from sharding.runtime.hosting import Host, Setup
from sharding.runtime.server import serving as server_module
from sharding.runtime.server.app import Api, Policy
from tests.support.cli import SHARDC
from tests.support.processes import PATIENCE, started, url_of

KEY = "sesame"
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 255, "extra_body": {"ignore_eos": True}}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE, http_client=direct)


@contextmanager
def serving(bundle, *options):
    command = [SHARDC, "serve", bundle, "--port", 0, "--name", "tiny", *options]
    with started(*command, env={"SHARDC_API_KEY": KEY}) as server, client_of(url_of(server)) as client:
        yield server, client


def complaints_of(server):
    """The rest of its log, without the lines of an ordinary life."""
    lines = server.stderr.read().splitlines()
    return [line for line in lines if not re.match(r"\S+ (request|draining|stopped)\b", line)]


def opened(client, path, body=None, headers=None, method=None):
    """The response, of any status, to what the client would not send."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    request = urllib.request.Request(str(client.base_url.join(path)), data, headers, method=method)
    try:
        return _DIRECT.open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        return error


def fetch(client, path, body=None, headers=None):
    with opened(client, path, body, headers) as response:
        return response.status, response.read().decode()


def metrics(client):
    families = text_string_to_metric_families(fetch(client, "/metrics")[1])
    return {
        " ".join([sample.name.removeprefix("shardc_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def running(api):
    """A server in this process, whose limits a test can patch and whose engine it can look at."""
    stopping = Stopping()
    with server_module._bound(server_module.Address("127.0.0.1", 0)) as listener:
        listener.listen()
        thread = threading.Thread(
            target=server_module._Server(api, stopping).run, args=[[listener]], daemon=True
        )
        with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}/v1") as client:
            thread.start()
            yield client
        stopping.signal = signal.SIGTERM
        thread.join(PATIENCE)
        assert not thread.is_alive()


@contextmanager
def serving_here(bundle):
    host = Host.here(Setup(open_bundle(bundle)))
    policy = Policy("tiny", None, 2048, 0)
    with (
        server_module._loaded(host, policy, None) as (model, context),
        running(api := Api(model, policy, context)) as client,
    ):
        yield api, client


def connected(client, data=b""):
    """A socket that has sent so much. Its small buffer fills soon if the test does not read."""
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    link.settimeout(PATIENCE)
    link.connect((client.base_url.host, client.base_url.port))
    link.sendall(data)
    return link


def posted(body, missing=0):
    """The bytes of a completion request, whose body may lack its last ones."""
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode()
    return head + b"Content-Length: %d\r\n\r\n" % len(data) + data[: len(data) - missing]


def response_on(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response


def events_of(response):
    *events, last = response.read().split(b"\n\n")[:-1]
    assert last == b"data: [DONE]"
    return [json.loads(event.removeprefix(b"data: ")) for event in events]
