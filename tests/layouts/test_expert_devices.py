"""`experts: {devices: ...}`: routed experts on devices of their own."""

import json
import re

import numpy as np
import pytest

from sharding.bundle import open_bundle
from sharding.runtime.device.loaded import LoadedDevice
from tests.gpu.machines import Machine
from tests.support.bundles import export
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_config
from tests.support.prediction import write_predicting
from tests.support.quantized import write_quantized
from tests.support.running import assert_generates_as_transformers, prompts_of
from tests.support.stepping import largest_error
from tests.support.sweeps import swept
from tests.support.tiny_models import write_tiny

VULKAN = "vulkan:llvmpipe"
ASKED = ["--tokens", "5,6,7,8", "--tokens", "9", "--max-new-tokens", 4, "--ignore-eos"]


def one_stage(target, experts_target, *expert_devices, **more):
    experts = {"devices": list(expert_devices), "target": experts_target}
    return [{"layers": "0-3", "devices": [0], "target": target, "experts": experts, **more}]


def test_it_matches_transformers_and_each_device_gets_only_its_tokens(experts_apart, monkeypatch):
    experts, calls, call = open_bundle(experts_apart).manifest.stages[0].experts, [], LoadedDevice.call

    def noting(device, function, values, **options):
        if function.startswith("experts_"):
            calls.append((device._id, values["rows"].copy()))
        return call(device, function, values, **options)

    monkeypatch.setattr(LoadedDevice, "call", noting)
    assert_generates_as_transformers(
        experts_apart, experts_apart.with_name("checkpoint"), prompts_of(1, 40, 5)
    )
    held = {0: range(3), 3: range(3, 5), 4: range(5, 7)}
    assert [it.edges for it in experts.routes] == [(0, 3, 5, 7)] * 2  # layer 1 is dense
    assert {id for id, _ in calls} == set(held)
    assert all(np.isin(rows[:, 1:4], held[id]).any(1).all() for id, rows in calls)


def test_only_they_hold_routed_experts(experts_apart):
    manifest = open_bundle(experts_apart).manifest
    holders = {it.id for it in manifest.devices if any(".experts." in own.name for own in it.parameters)}
    assert holders == {0, 3, 4, 5}
    for device in manifest.stages[0].experts.devices:
        assert not device.caches
        assert all(".experts." in it.name or it.values for it in device.parameters)


def test_it_is_packed_upgraded_and_verified(experts_apart, tmp_path):
    assert shardc("pack", experts_apart, "-o", tmp_path / "packed").exit_code == 0
    result = shardc("upgrade", tmp_path / "packed", "-o", tmp_path / "upgraded")
    assert result.exit_code == 0, result.output
    assert shardc("run", tmp_path / "upgraded", *ASKED).stdout == shardc("run", experts_apart, *ASKED).stdout
    assert shardc("verify", experts_apart).exit_code == 0


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["cpu", swept(VULKAN)])
def test_a_shared_expert_runs_meanwhile(tmp_path, target):
    model = write_tiny(tmp_path / "model", "qwen2_moe")  # its code computes the shared expert first
    bundle = export(tmp_path, "model", "--emit-mlir", stages=one_stage(target, "cpu", 1, 2))
    assert largest_error(bundle, model) < 1e-3
    meanwhile = re.search(
        r"call @comm.to_experts(.*?)call @comm.from_experts", (bundle / "device0.mlir").read_text(), re.S
    )
    assert meanwhile[1].count("flow.dispatch") >= 3


@pytest.mark.parametrize(
    ("model_type", "target", "experts_target"),
    [
        swept("mixtral", "cpu", VULKAN),
        *(
            swept(it, "cpu", "cpu")
            for it in (
                "gpt_oss",
                "deepseek_v3",
                "deepseek_v4",
                "qwen3_next",
                "llama4_text",
                "gemma4_text",
                "granitemoe",
            )
        ),
    ],
)
def test_other_models(tmp_path, model_type, target, experts_target):
    model = write_tiny(tmp_path / "model", model_type)
    assert (
        largest_error(export(tmp_path, "model", stages=one_stage(target, experts_target, 1, 2)), model) < 1e-3
    )


@pytest.mark.sweep
def test_quantized_experts(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "moe_intermediate_size": 32}
    source = write_checkpoint(tmp_path / "source", "qwen3_moe", **sizes)
    weights, twin = write_quantized(source, tmp_path, "fp8-block")
    bundle = export(tmp_path, weights, stages=one_stage("cpu", "cpu", 1, 2))
    assert_generates_as_transformers(bundle, twin, prompts_of(1, 40))


@pytest.mark.sweep
def test_a_prediction_layer_with_them_and_a_split_cache_in_bfloat16(tmp_path):
    write_predicting(tmp_path / "model", "deepseek_v3")
    stages = [{"layers": "0-3", "devices": [0, 1], "context": True, "experts": {"devices": [2]}}]
    bundle = export(tmp_path, "model", stages=stages, draft="mtp", replicas=2, dtype="bfloat16")
    result = shardc("verify", bundle)
    assert result.exit_code == 0, result.output
    assert json.loads(shardc("run", bundle, *ASKED, "--draft-tokens=2", "--json").stdout)["drafted_tokens"]


@pytest.mark.sweep
def test_a_card_beside_a_cpu_keeps_the_drivers_rules(tmp_path):
    write_checkpoint(tmp_path / "model", "mixtral", num_hidden_layers=4)
    bundle = export(tmp_path, "model", stages=one_stage("v100", "cpu", 1))
    run = Machine("h100").shardc("run", bundle, *ASKED).ended_well()
    assert run.count("launch") > 0
    assert len(run.stdout.splitlines()) == 2


def test_the_plan_shows_them(tmp_path):
    weights = write_checkpoint(tmp_path / "model", "mixtral")
    stage = (
        "{layers: 0-3, devices: [0], experts: {devices: [2, 1], target: cpu, shares: [4, 1], memory: 1kB}}"
    )
    config = write_config(weights, f"target: l4\nmemory: 24GB\nstages:\n- {stage}")
    result = shardc("plan", config, "--html", tmp_path / "page.html", "--lock", tmp_path / "lock")
    assert (result.exit_code, "device 2 is" in result.stderr, "plan.yaml:5" in result.stderr) == (
        1,
        True,
        True,
    )
    assert "Experts of stage 0" in (tmp_path / "page.html").read_text()
    assert json.loads((tmp_path / "lock").read_text())["stage 0 experts"]["target"] == "cpu"
    config.write_text(config.read_text().replace(", memory: 1kB", ""))
    plan = json.loads(shardc("plan", config, "--json").stdout)
    assert plan["stages"] == [{"layers": [0, 1, 2, 3], "devices": [0], "expert_devices": [2, 1]}]
    _, small, large = plan["devices"]
    assert (large["weight_bytes"], large["memory_bytes"], large["target"]) == (
        4 * small["weight_bytes"],
        None,
        "cpu",
    )
    assert sum(it["weight_bytes"] for it in plan["devices"]) == plan_of(weights).devices[0].weight_bytes


@pytest.mark.parametrize(
    ("family", "stages", "message"),
    [
        ("llama", "{layers: 0-3, devices: [0], experts: {devices: [1]}}", "this llama model has no experts"),
        ("mixtral", "{layers: 0-3, devices: [0], experts: {devices: [0]}}", "device 0 is twice in stage 0"),
        ("mixtral", "{layers: 0-3, devices: [0], experts: {target: cpu}}", "`devices` is missing"),
        (
            "mixtral",
            "{layers: 0-3, devices: [0], experts: {devices: [1, 2, 3, 4, 5, 6]}}",
            "model's 5 experts",
        ),
        ("mixtral", "{layers: 0-3, devices: [0, 1], shares: [3]}", "`shares` has 1 value for 2 devices"),
        ("mixtral", "{layers: 0-3, devices: [0, 1], shares: [3, 0]}", "`shares[1]` must be a whole number"),
        (
            "qwen3_moe",
            "{layers: 0, devices: [0]}, {layers: 1, devices: [1], experts: {devices: [3]}},"
            " {layers: 2-3, devices: [2]}",
            "this stage's layers have none",
        ),
    ],
)
def test_refusals(tmp_path, family, stages, message):
    result = shardc("plan", write_config(write_checkpoint(tmp_path / "model", family), f"stages: [{stages}]"))
    assert (result.exit_code, message in result.stderr, "plan.yaml:2" in result.stderr) == (2, True, True), (
        result.stderr
    )
