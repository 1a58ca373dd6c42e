import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from shardc_cli.terminal import inert

from tests.runtime import handmade
from tests.support.bundles import export, exported
from tests.support.checkpoints import reference_logits, reference_model, write_checkpoint
from tests.support.cli import SHARDC, shardc


@pytest.fixture(scope="module")
def bundle():
    return exported("llama", pipeline=2, tensor=2)


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle.parent, tmp_path / "copy") / "bundle"


def run_json(*args, stdin=None):
    result = shardc("run", *args, "--json", stdin=stdin)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("chat", [False, True])
def test_prompts_are_continued_and_streamed_as_text(bundle, chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")
    prompts = ["[bold]Hello", "{{ a }}"]
    options = ["--max-new-tokens", 5, "--ignore-eos"]
    asked = ["--prompt", prompts[0], "--prompt", prompts[1], *options, *["--chat"] * chat]
    found = run_json(bundle, *asked)
    assert (found.pop("drafted_tokens"), found.pop("accepted_tokens")) == (0, 0)
    of_chats = {"reasoning", "tool_calls"} if chat else set()
    assert set(found) == {"tokens", "text", "prefill_seconds", "decode_tokens_per_second"} | of_chats
    assert found["text"] == tokenizer.decode(found["tokens"], skip_special_tokens=True)
    assert shardc("run", bundle, *asked).stdout == "\n\n".join(found["text"]) + "\n"

    for prompt, tokens in zip(prompts, found["tokens"], strict=True):
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(prompt)
        by_ids = shardc("run", bundle, "--tokens", ",".join(map(str, ids["input_ids"])), *options)
        assert by_ids.stdout == ",".join(map(str, tokens)) + "\n"


def test_any_number_of_prompts_of_every_form_come_from_a_file_or_stdin(bundle, tmp_path):
    turn = [{"role": "user", "content": "hi"}]
    lines = ["a", {"prompt": "é\u2028"}, [5, 6], {"tokens": [7]}, turn, {"messages": turn}] * 2
    text = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\r\n\r\n"
    (tmp_path / "prompts").write_text(text, "utf-8-sig")
    options = [bundle, "--max-new-tokens", 5, "--ignore-eos"]
    plain = run_json(*options, "--prompt", "a", "--prompt", "é\u2028")["tokens"]
    ids = run_json(*options, "--tokens", "5,6", "--tokens", "7")["tokens"]
    chat = run_json(*options, "--chat", "--prompt", "hi")["tokens"]
    found = run_json(*options, "--prompts", tmp_path / "prompts")
    assert found["tokens"] == (plain + ids + chat * 2) * 2
    assert (
        shardc("run", *options, "--prompts", "-", stdin=text).stdout
        == inert("\n\n".join(found["text"])) + "\n"
    )
    refused = shardc("run", bundle, "--prompts", "-", stdin='"a"\n{"promt": "b"}')
    assert (refused.exit_code, "stdin:2" in refused.stderr, "`promt`" in refused.stderr) == (2, True, True)


def test_a_system_message_and_an_interactive_conversation_go_through_the_template(bundle):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")
    options, turns, answers = [bundle, "--max-new-tokens", 6], [{"role": "system", "content": "Be brief"}], []
    for line in ("one", "two"):
        turns.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        found = run_json(*options, "--messages", "-", stdin=json.dumps(turns))
        assert found["tokens"] == run_json(*options, "--tokens", ",".join(map(str, ids)))["tokens"]
        answers += found["text"]
        turns.append({"role": "assistant", "content": answers[-1]})
    options += ["--system", "Be brief"]
    assert run_json(*options, "--prompt", "one")["text"] == answers[:1]
    result = shardc("run", *options, "--interactive", stdin=f"one\n\n{'x' * 300}\ntwo\n{'y' * 190}\n")
    assert result.stdout.startswith(inert("\n".join(answers)) + "\n")
    assert "the line is left out" in result.stderr
    assert "its oldest turn is forgotten" in result.stderr


def test_stop_top_k_and_the_repetition_penalty(bundle):
    asked = [bundle, "--prompt", "Hello", "--max-new-tokens", 30, "--ignore-eos"]
    plain = run_json(*asked)
    (text,) = plain["text"]
    sampled = [*asked, "--temperature", 1, "--seed", 0]
    (varied,) = run_json(*sampled)["text"]
    never = [f"--stop={varied[2:4]}é", f"--stop={varied[-2:]}é"]
    assert run_json(*sampled, *never, f"--stop={varied[9:12]}")["text"] == [varied[:9]]
    assert run_json(*sampled, *never)["text"] == [varied]
    assert run_json(*asked, "--top-k", 1)["text"] == [text] != run_json(*asked, "--top-k", 50)["text"]
    checkpoint = bundle.parent / "checkpoint"
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)("Hello", return_tensors="pt").input_ids
    wanted = reference_model(checkpoint).generate(
        ids, max_new_tokens=30, repetition_penalty=2.0, eos_token_id=[]
    )
    assert run_json(*asked, "--repetition-penalty", 2)["tokens"] == wanted[:, 5:].tolist() != plain["tokens"]


def test_a_row_ends_at_its_end_token_and_is_padded_in_the_outputs(copy, tmp_path):
    rows = ["--tokens", "5,6,7", "--tokens", "9", "--max-new-tokens", 4]
    first, second = run_json(copy, *rows, "--ignore-eos")["tokens"]
    assert first[0] not in second
    (copy.parent / "checkpoint/generation_config.json").write_text(json.dumps({"eos_token_id": [first[0]]}))
    assert run_json(copy, *rows, "--outputs", tmp_path / "out")["tokens"] == [first[:1], second]
    outputs = load_file(tmp_path / "out")
    assert outputs["tokens"].tolist() == [[first[0], -1, -1, -1], second]
    assert (outputs["logits"].dtype, outputs["logits"].shape) == (np.float32, (2, 4, 101))
    assert outputs["logits"].any(-1).tolist() == [[True, False, False, False], [True] * 4]
    assert run_json(copy, *rows, "--ignore-eos")["tokens"] == [first, second]


@pytest.mark.parametrize(
    "settings",
    [
        lambda plain: {"repetition_penalty": 1.7},
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"no_repeat_ngram_size": 2},
        lambda plain: {"suppress_tokens": [plain[2]], "begin_suppress_tokens": [plain[0]]},
        lambda plain: {"bad_words_ids": [plain[1:3], [plain[5]]]},
        lambda plain: {"eos_token_id": plain[1], "min_new_tokens": 4},
        lambda plain: {"eos_token_id": plain[1], "min_length": 7},
    ],
)
def test_the_checkpoints_settings_give_the_tokens_of_transformers_generate(copy, settings):
    checkpoint, asked = copy.parent / "checkpoint", ["--tokens", "5,6,7", "--max-new-tokens", 40]
    (plain,) = run_json(copy, *asked, "--ignore-eos")["tokens"]
    (checkpoint / "generation_config.json").write_text(json.dumps(settings(plain)))
    wanted = (
        reference_model(checkpoint).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=40)[0, 3:].tolist()
    )
    assert run_json(copy, *asked)["tokens"] == [wanted]
    assert wanted != plain[: len(wanted)]


def test_a_setting_that_is_not_applied_or_makes_no_sense_is_named(copy):
    path = copy.parent / "checkpoint/generation_config.json"
    path.write_text('{"num_beams": 4}')
    assert "which `--beams 4` gives" in shardc("run", copy, "--tokens", "1").stderr
    path.write_text('{"penalty_alpha": 0.6}')
    assert "warning: `penalty_alpha` in" in shardc("run", copy, "--tokens", "1").stderr
    path.write_text('{"repetition_penalty": "high"}')
    result = shardc("run", copy, "--tokens", "1")
    assert (result.exit_code, "repetition_penalty" in result.stderr) == (2, True)


def test_an_overflow_of_float16_is_an_error_that_names_the_way_out(tmp_path):
    path = write_checkpoint(tmp_path / "bert", "bert", tokenizer=True) / "model.safetensors"
    large = {
        key: it * 1e6 if "intermediate.dense.weight" in key else it for key, it in load_file(path).items()
    }
    save_file(large, path, {"format": "pt"})
    assert reference_model(path.parent)(torch.tensor([[5, 6]])).last_hidden_state.isfinite().all()
    bundle = export(tmp_path, "bert", dtype="float16")
    result = shardc("run", bundle, "--prompt", "ab", "--outputs", tmp_path / "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (3, False)
    assert "are NaN: activations have likely overflowed `dtype: float16`" in result.stderr
    assert "hint: export with `dtype: bfloat16` or `dtype: float32`" in result.stderr


def test_nan_from_an_own_module_is_handed_over_with_a_warning(tmp_path):
    release = Path(__file__).parents[1] / "released/1"
    inputs = load_file(release / "own-inputs.safetensors")
    name = next(name for name, it in inputs.items() if it.dtype.kind == "f")
    save_file(inputs | {name: inputs[name] * np.nan}, tmp_path / "in")
    result = shardc("run", release / "own", "--inputs", tmp_path / "in", "--outputs", tmp_path / "out")
    assert (result.exit_code, f"are NaN: the input `{name}` is not finite" in result.stderr) == (0, True)
    assert any(np.isnan(it).any() for it in load_file(tmp_path / "out").values())


def test_sampling_follows_its_seed(bundle):
    options = ["--tokens", "1,2", "--max-new-tokens", 12, "--ignore-eos", "--top-p", 0.95, "--seed"]
    first, again, other = (run_json(bundle, *options, seed)["tokens"] for seed in (1, 1, 2))
    assert first == again != other


def test_a_fine_tune_runs_without_a_new_export(bundle, tmp_path):
    tuned = write_checkpoint(tmp_path / "tuned", "llama", seed=1)
    run_json(
        bundle, "--tokens", "3,4", "--weights", tuned, "--outputs", tmp_path / "out", "--max-new-tokens", 1
    )
    wanted = reference_logits(tuned, [3, 4])[-1].numpy()
    assert np.abs(load_file(tmp_path / "out")["logits"][0, 0] - wanted).max() <= 1e-3 * np.abs(wanted).max()


def test_forward_takes_and_gives_files(tmp_path):
    folder = handmade.write_bundle(tmp_path).folder
    save_file(handmade.inputs(), tmp_path / "in")
    found = run_json(folder, "--inputs", tmp_path / "in", "--outputs", tmp_path / "out")
    assert found == {"outputs": {"output": {"dtype": "float32", "shape": [2, 3, 16]}}}
    wanted = handmade.expected(handmade.weights(2), handmade.inputs())
    np.testing.assert_array_equal(load_file(tmp_path / "out")["output"], wanted)

    for arguments, message in [
        (["--tokens", "1"], "has `forward` and generates no tokens"),
        (["--inputs", tmp_path / "in", "--outputs", tmp_path / "in"], "would overwrite"),
        (["--inputs", folder / "manifest.json", "--outputs", tmp_path / "out"], "as a safetensors file"),
        (["--inputs", tmp_path / "none", "--outputs", tmp_path / "out"], "is not a file"),
    ]:
        result = shardc("run", folder, *arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_a_request_past_the_context_is_refused_with_the_limit(bundle):
    result = shardc("run", bundle, "--tokens", "1,2,3", "--max-new-tokens", 254)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr == (
        "error: prompt 1 has 3 tokens, and with 254 new that is past the bundle's `limits.context` of 256\n"
        "hint: ask for at most 253 new tokens, or export with a larger limit\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tokens 1,101", "token 101 of prompt 1 is outside the vocabulary of 101 tokens"),
        ("--tokens 1 --tokens -1", "token -1 of prompt 2 is outside"),
        ("--tokens 1 --system a", "--system needs --prompt"),
        ("--prompt a --stop=", "a stop string cannot be empty"),
        ("--prompt a --top-k -1", "top-k must be 0 or more"),
        ("--prompt a --repetition-penalty 0", "the repetition penalty must be above 0"),
        ("--prompts absent", "absent: no such file"),
        ("--prompts manifest.json", "manifest.json:1"),
        ("--prompts device0.vmfb", "is not text"),
        ("--prompts -", "holds no prompt"),
        ("--messages manifest.json", "is not a conversation"),
        ("--interactive --outputs b", "--interactive does not go with"),
        ("--tokens 1;2", "is not a list of token ids"),
        ("--prompt=", "prompt 1 has no tokens"),
        ("--prompt \udcff", "is not valid UTF-8"),
        ("--tokens 1 --max-new-tokens 0", "must be at least 1"),
        ("", "give one of --prompt, --tokens and --inputs"),
        ("--tokens 1 --prompt a", "give one of"),
        ("--tokens 1 --chat", "--chat needs --prompt"),
        ("--inputs a", "--inputs needs --outputs"),
        ("--inputs a --outputs b --seed 0", "--seed does not go with --inputs"),
        ("--inputs ../checkpoint/model.safetensors --outputs b", "is a decoder and takes no --inputs"),
        ("--tokens 1 --device cuda://0", "device 0 is compiled for `cpu`"),
        ("--tokens 1 --outputs none/out", "is not a writable folder"),
        ("--tokens 1 --outputs .", "is not a regular file"),
        ("--tokens 1 --outputs device1.vmfb", "would overwrite"),
        ("--tokens 1 --outputs ../checkpoint/model.safetensors", "would overwrite"),
        ("--tokens 1 --outputs ../checkpoint/config.json", "would overwrite"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(copy, monkeypatch, arguments, message):
    monkeypatch.chdir(copy)
    before = {path: path.stat().st_mtime_ns for path in copy.parent.rglob("*")}
    result = shardc("run", ".", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path: path.stat().st_mtime_ns for path in copy.parent.rglob("*")} == before


def test_outputs_replace_only_an_empty_file_or_earlier_outputs(copy, tmp_path):
    assert shardc("pack", copy, "-o", tmp_path / "packed").exit_code == 0
    run = ["run", tmp_path / "packed", "--tokens", "1", "--ignore-eos", "--max-new-tokens"]
    for kept in (copy.parent / "checkpoint/model.safetensors", copy.parent / "plan.yaml"):
        before, result = kept.read_bytes(), shardc(*run, 1, "--outputs", kept)
        assert (result.exit_code, "which `shardc run` did not write" in result.stderr) == (2, True)
        assert kept.read_bytes() == before
    (tmp_path / "out").touch()
    for count in (1, 2):
        assert shardc(*run, count, "--outputs", tmp_path / "out").exit_code == 0
        assert load_file(tmp_path / "out")["tokens"].shape == (1, count)


def test_a_tokenizer_that_cannot_encode_is_bad_input(copy):
    path = copy.parent / "checkpoint/tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["unk_token"] = "<absent>"
    path.write_text(json.dumps(tokenizer))
    result = shardc("run", copy, "--prompt", "é")
    assert (result.exit_code, "cannot encode the prompt" in result.stderr) == (2, True)


def test_a_damaged_or_missing_module_is_named(copy):
    module = copy / "device2.vmfb"
    module.write_bytes(module.read_bytes()[:-1] + b"?")
    result = shardc("run", copy, "--tokens", "1")
    assert (result.exit_code, f"{module} is damaged" in result.stderr) == (2, True)
    module.unlink()
    result = shardc("run", copy, "--tokens", "1")
    assert (result.exit_code, f"{module} is missing" in result.stderr) == (2, True)


def test_a_run_loads_neither_torch_nor_the_compiler_and_exits_quietly(bundle):
    command = [sys.executable, "-X", "importtime", SHARDC, "run", bundle, "--prompt", "Hello", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0
    lines = result.stderr.splitlines()
    assert [line for line in lines if not line.startswith("import time:")] == ["loading the model"]
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"iree.runtime", "torch", "iree.compiler"} == {"iree.runtime"}
