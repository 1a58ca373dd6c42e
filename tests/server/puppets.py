"""A model that says what a test tells it to, wherever its grammar allows that."""

from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from sharding.runtime.engine.capacity import Capacity
from sharding.runtime.engine.engine import Engine
from sharding.runtime.engine.padded import PaddedStages
from sharding.runtime.engine.service import Service
from sharding.runtime.inputs.processor import InputProcessor
from sharding.runtime.inputs.tokenizer import Tokenizer
from sharding.runtime.server.app import Api, Policy
from sharding.runtime.server.completions import Completions
from sharding.runtime.server.handlers import Decoder
from tests.runtime.test_text import files_in
from tests.server.clients import running


class Puppet(InputProcessor):
    """`script` is a text, token ids, a function from the prompt's text to either, or None for chance."""

    script = None
    is_loose = False  # chance goes on where the script ends

    def prepare(self, prompt, options, name="the prompt", streams=(0,)):
        opening = self.opening(prompt, name, options.kept_tokens)
        self.heard = self.tokenizer.decode(opening.tokens)
        said = self.script(self.heard) if callable(self.script) else self.script
        if said is None:
            return super().prepare(opening, options, name, streams)
        tokens = self.tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said

        def rule(new, scores):
            if len(new) < len(tokens):
                scores[tokens[len(new)]] += 1000
            elif not self.is_loose:
                scores[self.tokenizer.loaded.eos_token_id] += 1000

        return super().prepare(opening, replace(options, rule=rule), name, streams)


class EvenStages:
    """To them every token is as likely as any other."""

    depth = 1

    def __init__(self, vocabulary):
        self._vocabulary = vocabulary

    def submit(self, function, inputs):
        future = Future()
        future.set_result({"logits": np.zeros((len(inputs.get("start", [0])), self._vocabulary), np.float32)})
        return future


@contextmanager
def puppet_service(folder, context=4096):
    vocabulary = len(Tokenizer(files_in(folder)).loaded)
    capacity = Capacity(4, context, context // 4, vocabulary)
    stages = PaddedStages(EvenStages(vocabulary), capacity)
    with closing(Service(Engine(stages, None, capacity), capacity.batch)) as service:
        yield Puppet(files_in(folder), capacity), service


@contextmanager
def serving_puppet(folder, context=4096, **choices):
    policy = Policy(**{"name": "tiny", "api_key": None, "max_requests": 16, "shutdown_seconds": 0, **choices})
    with puppet_service(folder, context) as (puppet, service):
        api = Api(Decoder(Completions(puppet, policy.fits_max_tokens), service), policy, context)
        with running(api) as client:
            yield SimpleNamespace(puppet=puppet, api=api, client=client, chat=client.chat.completions)
