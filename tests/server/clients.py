"""A real server, and OpenAI's own client for it."""

import json
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import SHARDC
from tests.support.processes import PATIENCE, started, url_of

KEY = "sesame"
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 255, "extra_body": {"ignore_eos": True}}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def client_of(url):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE, http_client=http)


@contextmanager
def serving(bundle, *options):
    command = [SHARDC, "serve", bundle, "--port", 0, "--name", "tiny", *options]
    with started(*command, env={"SHARDC_API_KEY": KEY}) as server, client_of(url_of(server)) as client:
        yield server, client


def fetch(client, path, body=None, headers=None):
    """The status and the text, for what the client would not send."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    try:
        response = _DIRECT.open(
            urllib.request.Request(str(client.base_url.join(path)), data, headers), timeout=PATIENCE
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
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
