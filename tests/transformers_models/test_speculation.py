"""Speculative decoding through compiled modules."""

import functools
import json
import shutil

import pytest
import torch

import sharding
from sharding.runtime.engine.speculation.prediction_layer import PredictionLayer
from tests.server.clients import serving
from tests.support.bundles import export, exported, scratch_folder
from tests.support.cli import shardc
from tests.support.prediction import predicted_logits, prediction_layer_of, write_predicting
from tests.support.processes import torchrun
from tests.support.running import prompts_of
from tests.support.stepping import largest_error
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

LAYOUTS = {"qwen3_next": {"pipeline": 2, "tensor": 2}, "deepseek_v3": {"tensor": 2}}
LOOPING = [5, 9, 7, 5, 9, 8] * 6


@functools.cache
def predicting(model_type):
    folder = scratch_folder()
    model = write_predicting(folder / "model", model_type)
    return export(folder, "model", draft="mtp", parallel=LAYOUTS.get(model_type, {"pipeline": 2})), model


def run(bundle, *flags, prompts=(LOOPING,)):
    rows = [f"--tokens={','.join(map(str, it))}" for it in prompts]
    result = shardc("run", bundle, *rows, "--max-new-tokens=40", "--ignore-eos", "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model_type", ["qwen3_next", *map(swept, ["deepseek_v3", "glm4_moe", "deepseek_v32", "qwen3_5_text"])]
)
def test_the_prediction_layer_guesses_as_transformers_does(monkeypatch, model_type):
    """Also from its own guesses, after rejections, and over several chunks of a prompt."""
    (bundle, model), guesses, guess = predicting(model_type), [], PredictionLayer.guess
    layer, prompts = prediction_layer_of(model), prompts_of(150, 20)

    def noting(self, sequences):
        made = guess(self, sequences)
        guesses.extend(
            (it.tokens[: it.certain], it.tokens[it.certain :], own)
            for it, own in zip(sequences, made, strict=True)
            if own
        )
        return made

    monkeypatch.setattr(PredictionLayer, "guess", noting)
    result = run(bundle, "--draft-tokens=3", prompts=prompts)
    assert {len(drafts) for _, drafts, _ in guesses} == {0, 1, 2}
    for tokens, drafts, own in guesses[::7]:
        logits = predicted_logits(model, layer, tokens, drafts)[-1]
        assert logits[own.token] > logits.max() - 1e-3
    for prompt, tokens in zip(prompts, result["tokens"], strict=True):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=40, eos_token_id=None, do_sample=False)
        assert tokens == wanted[0, len(prompt) :].tolist()
    verdict = json.loads(shardc("verify", bundle, "--json").stdout)
    assert verdict["ok"]
    again = shardc("export", bundle.with_name("plan.yaml"), "-o", bundle.with_name("again"), "--json")
    assert not json.loads(again.stdout)["warnings"]
    assert ("draft", "logits") in {(it["function"], it["result"]) for it in verdict["checks"]}


def test_beside_its_prediction_layer_a_hybrid_model_gives_transformers_logits():
    assert largest_error(*predicting("qwen3_next")) < 1e-4


def test_plan_counts_the_layer_and_its_cache_on_the_last_stage():
    config = predicting("qwen3_next")[0].with_name("plan.yaml")
    plain = config.with_name("plain.yaml")
    stages = [{"layers": "0-1", "devices": [0]}, {"layers": "2-3", "devices": [1]}]
    plans = []
    for draft in ({}, {"draft": "mtp"}):
        plain.write_text(json.dumps({"weights": "model", "stages": stages, **draft}))
        plans.append(json.loads(shardc("plan", plain, "--json").stdout))
    (first, last), (first_with, last_with) = (it["devices"] for it in plans)
    assert first["weight_bytes"] == first_with["weight_bytes"]
    assert last_with["weight_bytes"] > last["weight_bytes"]
    assert last_with["cache_bytes"] > last["cache_bytes"]
    assert [bool(it["unused"]) for it in plans] == [True, False]


@pytest.mark.parametrize("sampling", [(), ("--temperature=0.9", "--seed=3", "--repetition-penalty=1.2")])
def test_a_hybrid_model_that_drafts_for_itself_is_always_right(sampling):
    bundle = predicting("qwen3_next")[0]
    plain, drafted = (run(bundle, *sampling, "--speculate", it) for it in ("off", bundle))
    assert drafted["tokens"] == plain["tokens"]
    assert plain["drafted_tokens"] == 0
    fixed = run(bundle, *sampling[:2], "--speculate", bundle, "--draft-tokens=4")
    assert fixed["accepted_tokens"] == fixed["drafted_tokens"] >= 30


@pytest.mark.parametrize(
    "model_type", [swept(it) for it in ("deepseek_v4", "glm5_next", "gemma3_text", "mamba2")]
)
def test_indexed_compressed_and_windowed_state_roll_back(tmp_path, model_type):
    write_tiny(tmp_path / "model", model_type)
    bundle = export(tmp_path, "model", limits={"tokens": 1024})
    drafted = run(bundle, "--speculate=ngram", "--draft-tokens=5", prompts=prompts_of(150))
    assert drafted["drafted_tokens"] > drafted["accepted_tokens"]
    assert drafted["tokens"] == run(bundle, prompts=prompts_of(150))["tokens"]


def run_under_torchrun(processes, bundle, *flags):
    asked = [f"--tokens={','.join(map(str, LOOPING))}", "--max-new-tokens=40", "--ignore-eos", "--json"]
    with torchrun(processes, "run", bundle, *asked, *flags) as launcher:
        output, errors = launcher.communicate()
    assert launcher.returncode == 0, errors
    return json.loads(output)


def test_under_torchrun():
    bundle = predicting("qwen3_next")[0]
    got, wanted = run_under_torchrun(4, bundle, "--draft-tokens=2"), run(bundle, "--draft-tokens=2")
    for field in ("tokens", "drafted_tokens", "accepted_tokens"):
        assert got[field] == wanted[field]


@pytest.mark.parametrize(
    ("processes", "tensor"), [(0, 2), (2, 1), pytest.param(4, 2, marks=pytest.mark.sweep)]
)
def test_drafts_that_enter_early_and_fail_leave_no_trace(processes, tensor):
    bundle, sampling = exported(pipeline=2, tensor=tensor), ("--temperature=1", "--top-k=2", "--seed=1")
    flags = (*sampling, "--speculate=ngram", "--draft-tokens=8", "--device=local-sync")
    drafted = run_under_torchrun(processes, bundle, *flags) if processes else run(bundle, *flags)
    assert drafted["drafted_tokens"] > drafted["accepted_tokens"] + 16
    assert drafted["tokens"] == run(bundle, *sampling)["tokens"]


def test_the_server_takes_a_prediction_and_counts_drafts():
    asked = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "a b c"}],
        "temperature": 0,
        "max_tokens": 30,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": ["abcabcabc"]}}}
    with serving(exported(), "--speculate=ngram", "--draft-tokens=3") as (_, client):
        held = client.chat.completions.create(
            **asked, response_format=schema, prediction={"type": "content", "content": '"abcabcabc"'}
        )
        assert (held.choices[0].message.content, held.choices[0].finish_reason) == ('"abcabcabc"', "stop")
        assert held.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_refusals(tmp_path):
    other = tmp_path / "copy"
    shutil.copytree(exported().parent, other)
    file = other / "checkpoint/tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    first, second = sorted(words, key=words.get)[20:22]
    words[first], words[second] = words[second], words[first]
    file.write_text(json.dumps(tokenizer))
    for flags, cause in (
        (["--speculate", other / "bundle"], "another vocabulary: the two differ first at token 20"),
        (["--speculate=mtp"], "export it with `draft: mtp`"),
        (["--speculate=ngrams"], "did you mean `ngram`"),
        (["--draft-tokens=2"], "needs a drafter"),
        (["--speculate=ngram", "--draft-tokens=0"], "from 1 to 32"),
    ):
        result = shardc("run", exported(), "--tokens=1", *flags)
        assert (result.exit_code, cause in " ".join(result.output.split())) == (2, True), result.output
    (tmp_path / "plan.yaml").write_text(f"weights: {other / 'checkpoint'}\ndraft: mtp\n")
    assert "stores no multi-token prediction layer" in shardc("plan", tmp_path / "plan.yaml").output
    with sharding.load(exported(), speculate="ngram") as drafted, sharding.load(exported()) as plain:
        assert drafted.generate([LOOPING]) == plain.generate([LOOPING])
