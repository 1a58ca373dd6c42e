"""A tied head, at which the first stage takes turns with the last."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import sharding
from sharding.bundle import open_bundle
from sharding.plan import shared_head
from sharding.plan.estimates import estimate_speed
from sharding.runtime.device.loaded import LoadedDevice
from tests.support.bundles import export, scratch_folder
from tests.support.checkpoints import reference_logits, write_checkpoint
from tests.support.cli import shardc
from tests.support.forked import run_forked
from tests.support.plans import SMOLLM2, plan_of
from tests.support.processes import PATIENCE, mpiexec
from tests.support.running import assert_close
from tests.support.sparse import LLAMA_1B, write_sparse_llama
from tests.support.tiny_models import write_tiny

PROMPTS = [list(range(3 + n, 3 + 9 * n)) for n in range(1, 5)]
NEW = 6
ASKED = [
    *(f"--tokens={','.join(map(str, it))}" for it in PROMPTS),
    *("--max-new-tokens", NEW, "--ignore-eos", "--device", "local-sync"),
]


def export_sharing(folder, **config):
    """Although a tiny model's head is too small to gain from that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_head, "_LEAST_BYTES_A_LAYER", 0)
        bundle = export(folder, "checkpoint", **config)
    assert open_bundle(bundle).manifest.shares_head
    return bundle


@pytest.fixture(scope="module")
def bundle():
    """Its logits are capped after the projection, and a stage lies between the two that share."""
    folder = scratch_folder()
    write_checkpoint(folder / "checkpoint", "gemma2", tokenizer=True)
    stages = [{"layers": layers, "devices": [at]} for at, layers in enumerate((0, "1-2", 3))]
    return export_sharing(folder, stages=stages)


@pytest.fixture
def calls(monkeypatch):
    """How often each function was called."""
    counted, call = [], LoadedDevice.call

    def counting(device, function, values, **options):
        counted.append(function)
        return call(device, function, values, **options)

    monkeypatch.setattr(LoadedDevice, "call", counting)
    return lambda: Counter(counted)


def assert_as_transformers(bundle, outputs):
    found = load_file(outputs)
    for prompt, tokens, logits in zip(PROMPTS, found["tokens"].tolist(), found["logits"], strict=True):
        wanted = torch.as_tensor(reference_logits(bundle.with_name("checkpoint"), prompt + tokens[:-1]))[
            -NEW:
        ]
        assert tokens == wanted.argmax(-1).tolist()
        assert_close(logits, wanted, 1e-4)


def test_about_half_of_the_heads_are_the_first_stages_and_all_match_transformers(bundle, calls, tmp_path):
    assert shardc("run", bundle, *ASKED, "--outputs", tmp_path / "found").exit_code == 0
    assert_as_transformers(bundle, tmp_path / "found")
    steps = (calls()["step"] + calls()["trunk"]) // 3
    assert steps // 3 <= calls()["head"] <= steps // 2


def test_the_first_stage_holds_the_table_once(bundle):
    names = [it.name for it in open_bundle(bundle).manifest.devices[0].parameters]
    assert [it for it in names if "layers" not in it] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize(
    ("prompts", "options"),
    [(PROMPTS, {}), ([[3]], {"devices": ["local-sync"]})],
    ids=["on the same cores", "one row"],
)
def test_steps_that_do_not_overlap_keep_their_heads(bundle, calls, prompts, options):
    with sharding.load(bundle, **options) as model:
        model.generate(prompts, max_new_tokens=NEW, ignore_eos=True)
    assert set(calls()) == {"step"}


def test_under_gloo(bundle, tmp_path):
    results = run_forked(tmp_path, [bundle] * 3, *ASKED, "--outputs", tmp_path / "found")
    assert [status for status, *_ in results] == [0] * 3, results
    assert_as_transformers(bundle, tmp_path / "found")


def test_verify_under_mpi_finds_what_one_process_finds(bundle, tmp_path):
    alone = json.loads(shardc("verify", bundle, "--record", tmp_path / "record", "--json").stdout)
    with mpiexec(3, "verify", bundle, "--reference", tmp_path / "record", "--json", hosts=3) as launcher:
        stdout, stderr = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 0, stderr
    assert json.loads(stdout)["checks"] == alone["checks"]


def test_verify_sees_a_fault_in_the_first_stages_head(bundle, monkeypatch):
    call = LoadedDevice.call

    def faulty(device, function, values, **options):
        results = call(device, function, values, **options)
        return results | {"logits": -results["logits"]} if function == "head" else results

    monkeypatch.setattr(LoadedDevice, "call", faulty)
    assert json.loads(shardc("verify", bundle, "--json").stdout)["diverged"] == 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [{"quantize": {"format": "int8", "rules": {"*embed_tokens*": "int8"}}}, {"dtype": "bfloat16"}],
    ids=["quantized", "bfloat16"],
)
def test_a_hybrid_model_gives_the_same_bits_on_both_stages(tmp_path, settings):
    write_tiny(tmp_path / "checkpoint", "lfm2")
    bundle = export_sharing(tmp_path, parallel={"pipeline": 2}, **settings)
    assert shardc("verify", bundle).exit_code == 0
    plain = shutil.copytree(bundle, tmp_path / "plain")
    manifest = json.loads((plain / "manifest.json").read_text())
    del manifest["stages"][0]["functions"]["head"]
    (plain / "manifest.json").write_text(json.dumps(manifest))
    for folder in (bundle, plain):
        assert shardc("run", folder, *ASKED, "--outputs", folder.with_suffix(".found")).exit_code == 0
    assert torch.equal(*(load_file(it.with_suffix(".found"))["logits"] for it in (bundle, plain)))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_through_transformers(tmp_path, family, calls):
    write_checkpoint(tmp_path / "checkpoint", family, vocab_size=256)
    bundle = export_sharing(tmp_path, parallel={"pipeline": 2}, implementation="transformers")
    assert shardc("run", bundle, *ASKED, "--outputs", tmp_path / "found").exit_code == 0
    assert calls()["head"]
    assert_as_transformers(bundle, tmp_path / "found")


def plan_of_1b(folder, text, **settings):
    return plan_of(write_sparse_llama(folder, **LLAMA_1B | {"num_hidden_layers": 16} | settings), text)


def cut_after(layer, first="", last=""):
    stages = f"layers: 0-{layer}, devices: [0]{first}", f"layers: {layer + 1}-15, devices: [1]{last}"
    return "stages:" + "".join(f"\n- {{{it}}}" for it in stages)


@pytest.mark.parametrize(
    ("text", "model", "shares"),
    [
        ("parallel: {pipeline: 2}", {}, True),
        ("parallel: {pipeline: 2}", {"tie_word_embeddings": False}, False),
        ("parallel: {pipeline: 2}", {"intermediate_size": 65536}, False),
        ("parallel: {pipeline: 2}", SMOLLM2, False),
        ("parallel: {pipeline: 2}\ntarget: h100", {}, False),
        ("parallel: {pipeline: 2, tensor: 2}", {}, False),
        ("", {}, False),
        (cut_after(8), {}, True),
        (cut_after(9), {}, False),
        (cut_after(7, last=", target: 'cpu:haswell'"), {}, False),
        (cut_after(7, first=", hardware: {bandwidth: 5GB/s}"), {}, False),
    ],
)
def test_it_is_shared_only_where_that_evens_like_cpus_out(tmp_path, text, model, shares):
    assert bool(shared_head.table_of_shared_head(plan_of_1b(tmp_path / "model", text, **model))) == shares


def test_the_estimate_of_a_batch_counts_half_a_head_on_each_stage(tmp_path):
    text = "parallel: {pipeline: 2}\nhardware: {bandwidth: 1GB/s, compute: 1TFLOP/s}\nlimits: {batch: 2}"
    tied, untied = (
        estimate_speed(plan_of_1b(tmp_path / str(it), text, tie_word_embeddings=it)) for it in (True, False)
    )
    assert tied.batch_tokens_per_second / tied.decode_tokens_per_second == pytest.approx(2, rel=0.01)
    assert untied.batch_tokens_per_second / untied.decode_tokens_per_second < 1.75
