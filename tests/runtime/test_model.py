"""`sharding.load`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import sharding
from tests.server.clients import eventually
from tests.support.bundles import exported
from tests.support.checkpoints import reference_model
from tests.support.manual import blocks


@pytest.fixture(scope="module")
def bundle():
    return exported("llama", pipeline=2, tensor=2)


@pytest.fixture(scope="module")
def model(bundle):
    with sharding.load(bundle) as model:
        yield model


def test_generate_stream_and_chat_give_transformers_answers(bundle, model):
    reference = reference_model(bundle.parent / "checkpoint")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")
    turn = [{"role": "user", "content": "Hello"}]
    plain, chat = (
        tokenizer("Hello").input_ids,
        tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids,
    )
    answers = model.generate(["Hello", torch.tensor(plain), turn], max_new_tokens=9)
    for given, ids, answer in zip(("Hello", plain, turn), (plain, plain, chat), answers, strict=True):
        wanted = reference.generate(torch.tensor([ids]), max_new_tokens=9)[0, len(ids) :].tolist()
        assert (answer.tokens, answer.text) == (wanted, tokenizer.decode(wanted, skip_special_tokens=True))
        assert answer.finish_reason == ("stop" if wanted[-1] == 2 else "length")
        assert "".join(model.stream(given, max_new_tokens=9)) == answer.text
    assert model.chat(turn, max_new_tokens=9) == answers[2]
    (stopped,) = model.generate("Hello", stop=answers[0].text[:2])
    assert (stopped.text, stopped.finish_reason) == ("", "stop")


def test_without_a_number_as_many_tokens_come_as_fit(model):
    assert [len(it.tokens) for it in model.generate([[1] * 250, [1]], ignore_eos=True)] == [6, 64]


def test_threads_share_it_and_a_stream_that_is_left_is_cancelled(model):
    prompts, engine = [str(number) for number in range(9)], model._decoder()[1].engine
    with ThreadPoolExecutor(9) as threads:
        together = list(threads.map(lambda it: model.generate([it], max_new_tokens=8)[0], prompts))
    assert together == model.generate(prompts, max_new_tokens=8)
    before = engine.totals.generated_tokens
    for _ in model.stream("a", max_new_tokens=255, ignore_eos=True):
        break
    eventually(lambda: not engine.is_busy)
    assert engine.totals.generated_tokens - before < 255


def test_mistakes_are_named(model):
    for call, words in [
        (lambda: model.generate([1, 2]), "a prompt is a text"),
        (lambda: model.generate(["a"], max_new_tokens=0), "at least 1"),
        (lambda: model.stream("a" * 256), "`limits.context` of 256"),
        (lambda: model.chat("Hello"), "must be a list"),
        (lambda: model.forward(input_ids=[[1]]), "is a decoder"),
    ]:
        with pytest.raises(sharding.InputError, match=words):
            call()
    with pytest.raises(TypeError, match="did you mean `max_new_tokens`"):
        model.generate(["a"], max_tokens=1)


def test_closing_or_dropping_it_ends_its_threads_and_its_requests(bundle):
    before = set(threading.enumerate())
    with sharding.load(bundle) as model:
        stream = model.stream("a", max_new_tokens=255, ignore_eos=True)
        next(stream)
    for call in (lambda: list(stream), lambda: model.generate(["a"])):
        with pytest.raises(sharding.InputError, match="closed"):
            call()
    sharding.load(bundle).generate(["a"], max_new_tokens=1)
    assert set(threading.enumerate()) <= before


def test_the_manuals_example_runs(bundle, monkeypatch, capsys):
    (example,) = (block for block in blocks("docs/serving.md", "python") if "sharding.load" in block)
    monkeypatch.chdir(bundle.parent)
    exec(example, {})
    assert capsys.readouterr().out
