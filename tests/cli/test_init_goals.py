"""`init` with a target or a goal."""

import json

import pytest
import yaml

from sharding.runtime.device.cores import Core, Topology
from tests.support.cli import shardc
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe


@pytest.fixture
def llama(tmp_path):
    return write_sparse_llama(tmp_path / "model", "70B")


def planned(weights, options):
    config = weights.with_name("out.yaml")
    result = shardc("init", weights, *options.split(), "-o", config)
    assert result.exit_code == 0, result.output
    plan = json.loads(shardc("plan", config, "--json").stdout)
    for it in plan["devices"]:
        assert it["weight_bytes"] + it["cache_bytes"] + it["activation_bytes"] <= it["memory_bytes"]
    return plan


def widths(plan):
    return [len(stage["devices"]) for stage in plan["stages"]]


def test_each_goal_wins_at_its_own_figure(llama):
    options = "--target l40s --devices 8 --batch 512 --context 1024 --goal"
    quick, many = (planned(llama, f"{options} {goal}") for goal in ("latency", "throughput"))
    assert (quick["dtype"], quick["limits"]) == ("bfloat16", {"batch": 512, "context": 1024})
    assert max(widths(quick)) > max(widths(many))
    assert quick["estimate"]["decode_tokens_per_second"] > many["estimate"]["decode_tokens_per_second"]
    assert quick["estimate"]["batch_tokens_per_second"] < many["estimate"]["batch_tokens_per_second"]


def test_without_devices_it_takes_the_fewest_that_fit(llama):
    assert len(planned(llama, "--target h100")["devices"]) == 2
    assert len(planned(llama, "--target h100 --batch 32 --context 4096")["devices"]) == 3
    result = shardc("init", llama, "--target", "l4", "--devices", 1)
    assert (result.exit_code, "no layout fits" in result.stderr) == (1, True)


def test_a_stage_stays_on_one_host_and_one_kind_of_card(llama):
    assert widths(planned(llama, "--target h100 --devices 8 --per-host 4")) == [4, 4]
    mixed = planned(llama, "--target h100,h100,l4,l4")
    assert [{mixed["devices"][id]["target"] for id in it["devices"]} for it in mixed["stages"]] == [
        {"cuda:sm_90"},
        {"cuda:sm_89"},
    ]
    assert len(mixed["stages"][0]["layers"]) > 3 * len(mixed["stages"][1]["layers"])


def test_qwen3_235b_in_fp8_is_even_on_8_cards(tmp_path):
    qwen = write_sparse_qwen3_moe(tmp_path / "model", 94, 4096, 64, 1536, fp8=True)
    sizes = [
        it["weight_bytes"] + it["cache_bytes"] for it in planned(qwen, "--target h100 --devices 8")["devices"]
    ]
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.parametrize(
    ("options", "message"),
    [("", "nothing says how many devices"), ("--target h100,l4 --devices 3", "--target has 2 values for 3")],
)
def test_refusals(llama, options, message):
    result = shardc("init", llama, *options.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


def written(weights, *options):
    result = shardc("init", weights, *options)
    assert result.exit_code == 0, result.output
    return yaml.safe_load(result.stdout)


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [
        ("sapphirerapids", "bfloat16"),
        ("znver4", "bfloat16"),
        ("icelake-server", "float32"),
        ("znver3", "float32"),
    ],
)
def test_a_cpu_gets_bfloat16_where_that_is_faster(llama, cpu, dtype):
    assert written(llama, "--target", f"cpu:{cpu}", "--devices", 1)["dtype"] == dtype


@pytest.mark.parametrize("nodes", [1, 4])
def test_this_machines_cpu_gets_a_rank_for_each_numa_node(llama, monkeypatch, nodes):
    topology = Topology(tuple(Core(cpu // 2, (cpu,)) for cpu in range(2 * nodes)))
    monkeypatch.setattr("sharding.runtime.device.cores.own_topology", lambda: topology)
    config = llama.with_name("out.yaml")
    assert shardc("init", llama, "--target", "cpu", "-o", config).exit_code == 0
    assert widths(json.loads(shardc("plan", config, "--json").stdout)) == [nodes]
