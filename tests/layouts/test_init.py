"""`init` with a target or a goal: it finds the manual's layouts by itself, and says what it assumes."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from scripts.benchmark.checkpoints import deepseek_v3
from sharding.hardware import Hardware, hardware_of
from sharding.runtime.device.cores import Core, Topology
from sharding.targets import parse_target
from tests.support.cli import shardc
from tests.support.plans import plan_of, write_config
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe
from tests.support.sweeps import swept

PAGE = (Path(__file__).parents[2] / "docs/layouts.md").read_text()
CASES = re.findall(r"```sh\nshardc (init .*?)\n```\n\n```yaml\n(.*?)```", PAGE, re.S)
WRITERS = {
    "llama-8b": lambda folder: write_sparse_llama(folder, "8B"),
    "llama-70b": lambda folder: write_sparse_llama(folder, "70B"),
    "qwen3-235b": lambda folder: write_sparse_qwen3_moe(folder, 94, 4096, 64, 1536),
    "deepseek-v3": deepseek_v3,
}


def placed(config):
    plan = json.loads(shardc("plan", config, "--json").stdout)
    devices = [(it["target"], it["weight_bytes"], it["cache_bytes"]) for it in plan["devices"]]
    return plan["stages"], plan["limits"], devices


def test_the_manual_has_five_cases():
    assert len(CASES) == 5


@pytest.mark.parametrize(
    ("command", "config"), [swept(*it) if "deepseek" in it[0] else it for it in CASES], ids=range(5)
)
def test_it_finds_the_manuals_configs(tmp_path, monkeypatch, command, config):
    monkeypatch.chdir(tmp_path)
    _, weights, *_ = words = shlex.split(command)
    WRITERS[Path(weights).name](tmp_path / weights)
    result = shardc(*words, "-o", "found.yaml")
    assert result.exit_code == 0, result.output
    Path("manual.yaml").write_text(config)
    assert placed("found.yaml") == placed("manual.yaml")


@pytest.fixture
def llama(tmp_path):
    return write_sparse_llama(tmp_path / "model", "70B")


def init(weights, options):
    config = weights.with_name("out.yaml")
    result = shardc("init", weights, *options.split(), "-o", config)
    assert result.exit_code == 0, result.output
    plan = json.loads(shardc("plan", config, "--json").stdout)
    for it in plan["devices"]:
        assert it["weight_bytes"] + it["cache_bytes"] + it["activation_bytes"] <= it["memory_bytes"]
    return result.stderr, plan


def planned(weights, options):
    return init(weights, options)[1]


def test_cards_on_a_slow_network_get_stages(llama):
    said, plan = init(llama, "--target h100 --devices 3 --per-host 1 --network 1Gb/s")
    assert "assuming 3 hosts, joined at 1Gb/s" in said
    assert [(it["stage"], it["host"]) for it in plan["devices"]] == [(0, 0), (1, 1), (2, 2)]
    assert "joined at 200Gb/s (--network)" in init(llama, "--target h100 --devices 3 --per-host 1")[0]


def test_prompts_and_a_pool_size_the_batch(llama):
    options = (
        "--target h100 --devices 4 --context 32768 --goal throughput --cache-tokens 200000 --prompt-tokens"
    )
    short, long = (init(llama, f"{options} {tokens}")[1] for tokens in (500, 20000))
    assert (short["limits"]["tokens"], long["estimate"]["prompt_tokens"]) == (200000, 20000)
    assert long["limits"]["batch"] <= 10 < 100 < short["limits"]["batch"]


def test_unlike_memories_get_shares(llama):
    _, plan = init(llama, "--target h200 --memory 120GB,40GB")
    large, small = (it["weight_bytes"] for it in plan["devices"])
    assert (len(plan["stages"]), round(large / small)) == (1, 3)


def test_it_quantizes_only_if_nothing_else_fits(llama):
    assert "`quantize" not in init(llama, "--target h100 --devices 2")[0]
    assert "the config has `quantize: int8`" in init(llama, "--target rtx4090 --devices 4")[0]
    assert "the config has `quantize: int4`" in init(llama, "--devices 2 --memory 24GB --goal latency")[0]
    narrowest = shardc("init", llama, "--devices", 2, "--memory", "24GB")
    assert (narrowest.exit_code, "it fits with `quantize: int4`" in narrowest.stderr) == (1, True)


def test_a_hint_names_only_what_can_help(llama):
    weights_too_large = shardc("init", llama, "--target", "l4,t4").stderr
    assert weights_too_large.endswith("hint: add devices or memory\n")
    cache_too_large = shardc(
        "init", llama, *["--target", "h100", "--devices", "2", "--batch", "4096", "--context", "8192"]
    ).stderr
    assert cache_too_large.endswith("or lower --batch or --context\n")
    config = "memory: 13GB\nparallel: {tensor: 16}\nlimits: {batch: 10, context: 8192}"
    assert "`context: true`" in shardc("plan", write_config(llama, config)).stderr
    assert (
        "`context: true`"
        not in shardc("plan", write_config(llama, config.replace("batch: 10", "batch: 99"))).stderr
    )


def test_estimates_follow_the_context_and_each_stages_figures(llama):
    def estimate(text):
        return json.loads(shardc("plan", write_config(llama, text), "--json").stdout)["estimate"]

    short, long = (estimate(f"target: h100\nlimits: {{context: {it}}}") for it in (2048, 8192))
    assert (short["prompt_tokens"], long["prompt_tokens"]) == (512, 2048)
    two = "target: h100\nhardware: {per_host: 1, network: 1Gb/s}\nstages: [{layers: 0-79, devices: [0, 1]%s}]"
    usual, late = estimate(two % ""), estimate(two % ", hardware: {latency: 1.2ms}")
    added = 1 / late["decode_tokens_per_second"] - 1 / usual["decode_tokens_per_second"]
    assert added == pytest.approx(163 * 1e-3)  # two sums a layer, the embedding's, and two to choose a token
    assert plan_of(llama, "hardware: {network: 1Gb/s}").config.hardware.network == 125e6


def test_a_card_is_planned_at_the_rates_that_it_can_have():
    def figures(card, ranks=2):
        return hardware_of(parse_target(card), "bfloat16", Hardware(), ranks)

    assert [figures("mi300x", ranks).link for ranks in (2, 4, 8)] == [64e9, 192e9, 448e9]
    assert [figures(card).compute for card in ("v100", "t4", "rx7900xtx")] == [15.7e12, 8.1e12, 61e12]


def test_the_page_shows_hosts_and_replicas(llama, tmp_path):
    config = write_config(llama, "replicas: 2\nparallel: {tensor: 4}\nhardware: {per_host: 2}")
    assert shardc("plan", config, "--html", tmp_path / "page.html").exit_code == 0
    text = " ".join(re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text()).split())
    assert "device 3 host 1" in text
    assert "Replica 1: devices 4-7 on hosts 2-3" in text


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
