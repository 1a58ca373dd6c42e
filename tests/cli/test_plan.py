import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.cli import shardc
from tests.support.plans import write_config, write_smollm2_shape
from tests.support.sparse import write_sparse_llama

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
TWO_BY_TWO = "parallel: {pipeline: 2, tensor: 2}\n"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_smollm2_shape(tmp_path / "model", num_hidden_layers=4)


def plan(model, text, *options):
    return shardc("plan", write_config(model, text).name, *options)


def lines(text):
    return [line.rstrip() for line in text.splitlines()]


def test_the_table(model):
    result = plan(model, TWO_BY_TWO + "memory: 100MiB")
    assert (result.exit_code, result.stderr) == (0, "")
    assert lines(result.stdout) == [
        "llama: 4 layers in 2 stages on 4 devices; float32; batch 4, context 2048, step 256",
        "stage  layers  target  device   weights     cache     total            budget  activations",
        "0      0-1     cpu          0  34.0 MiB  16.0 MiB  50.0 MiB  50% of 100.0 MiB      8.4 MiB",
        "                            1  33.8 MiB  16.0 MiB  49.8 MiB  50% of 100.0 MiB      8.4 MiB",
        "1      2-3     cpu          2  34.0 MiB  16.0 MiB  50.0 MiB  50% of 100.0 MiB     20.2 MiB",
        "                            3  33.8 MiB  16.0 MiB  49.8 MiB  50% of 100.0 MiB     20.2 MiB",
    ]


def test_json_is_alone_on_stdout(model):
    result = plan(model, TWO_BY_TWO + 'rules: {"*.k_proj.weight": {split: 0, unit: 192}}', "--json")
    document = json.loads(result.stdout)
    assert result.stderr == f"warning: {document['warnings'][0]}\n"
    layer = (256 * 2 + 192 + 128 + 768 * 3 + 2) * 576 * 2
    assert document["devices"][3] == {
        "id": 3,
        "stage": 1,
        "rank": 1,
        "target": "cpu",
        "weight_bytes": 2 * layer + (24576 + 1) * 576 * 2,
        "cache_bytes": 2 * (4 * 2048 * 2 * 2 * 64 * 4),
        "activation_bytes": 21233664,
        "snapshot_bytes": 0,
        "memory_bytes": None,
    }


def test_a_plan_over_its_budget_is_shown_and_exits_1(model):
    result = plan(model, TWO_BY_TWO + "memory: 50MiB")
    assert result.exit_code == 1
    assert result.stdout.count(" over 50.0 MiB") == 2
    assert lines(result.stderr) == [
        "error: device 2 is 37.6 KiB over its budget of 50.0 MiB: "
        "it holds 34.0 MiB of weights and 16.0 MiB of cache (2 of 4 devices are over)",
        "  --> plan.yaml:3",
        "   3 | memory: 50MiB",
        "               ^^^^^",
        "hint: the weights alone fit: lower `limits` to shrink the cache, or use more devices",
    ]
    assert len(json.loads(plan(model, TWO_BY_TWO + "memory: 50MiB", "--json").stdout)["devices"]) == 4


def test_a_refusal_points_at_the_line_and_writes_nothing(model):
    text = "stages:\n  - {layers: 0, devices: [0]}\n  - {layers: 3, devices: [1]}"
    result = plan(model, text, "--lock", "plan.lock", "--html", "plan.html")
    assert (result.exit_code, result.stdout) == (2, "")
    assert lines(result.stderr) == [
        "error: layers 1-2 are in no stage",
        "  --> plan.yaml:4",
        "   4 |   - {layers: 3, devices: [1]}",
        "                    ^",
        "hint: the stage before ends at layer 0",
    ]
    assert sorted(path.name for path in Path().iterdir()) == ["model", "plan.yaml"]


def test_explain(model):
    result = plan(model, TWO_BY_TWO, "--explain", "model.layers.3.self_attn.k_proj.weight")
    assert lines(re.sub(r"yaml:\d+", "yaml:N", result.stdout)) == [
        "model.layers.3.self_attn.k_proj.weight: bfloat16 [192, 576]",
        "stage 1: split 0 (shards overlap)",
        'rule: "*.self_attn.k_proj.*": {split: 0, unit: head_dim, follow: self_attn.o_proj.weight} '
        "(built-in llama.yaml:N)",
        "device  indices      bytes",
        "     2  0:128    144.0 KiB",
        "     3  64:192   144.0 KiB",
    ]


def test_explain_follows_a_tied_key_to_both_stages_and_names_the_users_line(model):
    text = TWO_BY_TWO + "rules: {lm_head.weight: replicate}"
    first, last = json.loads(plan(model, text, "--explain", "model.embed_tokens.weight", "--json").stdout)[
        "explain"
    ]
    assert (first["placement"], first["shards"][1]["ranges"]) == ("split 0", [[24576, 49152]])
    assert (last["name"], last["placement"], last["rule_at"]) == (
        "lm_head.weight",
        "replicated",
        "plan.yaml:3",
    )


def test_explain_suggests_the_nearest_key(model):
    result = plan(model, "", "--explain", "model.nrom.weight")
    assert result.exit_code == 2
    assert "did you mean `model.norm.weight`" in result.stderr


def test_a_lock_of_version_1_still_checks_what_it_did(model):
    shutil.copy(GOLDEN / "config-v1.yaml", "plan.yaml")
    assert (
        shardc("plan", "plan.yaml", "--check", GOLDEN / "config-v1.lock", "--lock", "new.lock").exit_code == 0
    )
    old, new = (json.loads(it.read_text()) for it in (GOLDEN / "config-v1.lock", Path("new.lock")))
    assert list(new.pop("checkpoint")) == ["weights"]
    assert new == old | {"shardc_lock": 2}
    assert (
        shardc("plan", "plan.yaml", "--check", GOLDEN / "config-v1.lock", "--set", "dtype=float16").exit_code
        == 1
    )


def test_a_lock_shows_other_settings_of_the_checkpoint(model):
    plan(model, "", "--lock", "plan.lock")
    settings = json.loads((model / "config.json").read_text())
    for change, status in (({"transformers_version": "9"}, 0), ({"rms_norm_eps": 0.5}, 1)):
        (model / "config.json").write_text(json.dumps(settings | change))
        result = plan(model, "", "--check", "plan.lock", "--json")
        assert result.exit_code == status
    assert [(it["section"], it["fact"]) for it in json.loads(result.stdout)["changes"]] == [
        ("checkpoint", "weights")
    ]


def test_a_lock_outlives_a_move_a_checkout_with_crlf_and_reworded_rules(model):
    plan(model, TWO_BY_TWO, "--lock", "plan.lock")
    Path("plan.lock").write_bytes(Path("plan.lock").read_bytes().replace(b"\n", b"\r\n"))
    same = TWO_BY_TWO + 'rules: {"*.1.mlp.up_proj.weight": {split: 0}}'
    assert plan(model.rename(model.with_name("moved")), same, "--check", "plan.lock").exit_code == 0


def test_check_shows_what_moved(model):
    plan(model, TWO_BY_TWO, "--lock", "plan.lock")
    moved = "stages: [{layers: 0-2, devices: [0, 1]}, {layers: 3, devices: [2, 3]}]\n"
    moved += "rules: {lm_head.weight: {split: 1}}"
    result = plan(model, moved, "--check", "plan.lock")
    assert result.exit_code == 1
    assert "stage 0\n- layers: 0-1\n+ layers: 0-2\n" in result.stdout
    assert "+ lm_head.weight: bfloat16 [49152, 576], split 1: 0:288 | 288:576\n" in result.stdout
    assert "- cache_bytes: 16777216\n+ cache_bytes: 8388608\n" in result.stdout
    assert result.stderr.startswith("error: the plan differs from plan.lock in 11 places\n")
    changes = json.loads(plan(model, moved, "--check", "plan.lock", "--json").stdout)["changes"]
    assert changes[0] == {"section": "stage 0", "fact": "layers", "locked": "0-1", "planned": "0-2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the lock"),
        ("", "it is not JSON"),
        ("{\n<<<<<<< HEAD", "plan.lock:2"),
        ("[" * 100_000, "is not a lock of a plan"),
        ('{"shardc_lock": 1, "model": [1]}', "is not a lock of a plan"),
        ('{"shardc_lock": 3}', "upgrade shardc"),
    ],
    ids=["absent", "empty", "conflict", "deep", "misshapen", "newer"],
)
def test_a_bad_lock_is_bad_input_and_no_difference(model, content, message):
    if content is not None:
        Path("plan.lock").write_text(content)
    result = plan(model, "", "--check", "plan.lock")
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_check_cannot_rewrite_its_own_lock(model):
    plan(model, "", "--lock", "plan.lock")
    assert plan(model, TWO_BY_TWO, "--lock", "plan.lock", "--check", "./plan.lock").exit_code == 2
    assert plan(model, "", "--check", "plan.lock").exit_code == 0


@pytest.mark.parametrize("option", ["--lock", "--html"])
def test_an_output_replaces_only_its_own_kind(model, option):
    assert plan(model, "", option, "new/out").exit_code == 0
    before = Path("new/out").read_text()
    assert plan(model, TWO_BY_TWO, option, "new/out").exit_code == 0
    assert Path("new/out").read_text() != before
    settings = (model / "config.json").read_text()
    assert plan(model, "", option, model / "config.json").exit_code == 2
    assert (model / "config.json").read_text() == settings


def test_one_bad_output_stops_the_other(model):
    assert plan(model, "", "--html", "plan.html", "--lock", "plan.yaml").exit_code == 2
    assert plan(model, "", "--html", "plan.html", "--lock", "plan.yaml/lock").exit_code == 2
    assert plan(model, "", "--html", "same", "--lock", "same").exit_code == 2
    assert sorted(path.name for path in Path().iterdir()) == ["model", "plan.yaml"]


@pytest.mark.parametrize(
    ("name", "preset", "stages"),
    [
        ("smollm2-pp2-tp3", None, [(15, 3), (15, 3)]),
        ("smollm2-unequal-stages", None, [(20, 3), (10, 1)]),
        ("llama-70b-pp2-tp4", "70B", [(40, 4), (40, 4)]),
        ("llama-405b-pp2-tp8", "405B", [(63, 8), (63, 8)]),
    ],
)
def test_shipped_configs_fit_their_models_shape(tmp_path, name, preset, stages):
    weights = write_sparse_llama(tmp_path / "m", preset) if preset else write_smollm2_shape(tmp_path / "m")
    text = re.sub(r"weights: hf://.*", "", (ROOT / "configs" / f"{name}.yaml").read_text())
    result = shardc("plan", write_config(weights, text), "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert [(len(it["layers"]), len(it["devices"])) for it in json.loads(result.stdout)["stages"]] == stages
