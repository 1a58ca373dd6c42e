"""`replicas: N`: copies of the layout that share the requests."""

import json

import numpy as np
import pytest

import sharding
from sharding.bundle import open_bundle
from sharding.runtime.device.assignment import bind_all
from sharding.runtime.device.cores import Core, Topology
from tests.support.bundles import export, exported, scratch_folder
from tests.support.cli import shardc
from tests.support.processes import PATIENCE, torchrun
from tests.support.running import assert_generates_as_transformers, prompts_of


def copies(family, **parallel):
    """Its modules are those of the bundle that other tests use, so nothing is compiled again."""
    single = exported(family, **parallel)
    return export(scratch_folder(), single.with_name("checkpoint"), parallel=parallel, replicas=2), single


@pytest.fixture(scope="module")
def bundles():
    return copies("llama", pipeline=1, tensor=1)


def test_they_share_modules_and_archives_and_the_plan_lists_all(tmp_path):
    bundle, single = copies("llama", pipeline=2, tensor=2)
    assert sorted(it.name for it in bundle.iterdir()) == sorted(it.name for it in single.iterdir())
    plan = json.loads(shardc("plan", bundle.with_name("plan.yaml"), "--json").stdout)
    assert [(it["id"], it["replica"], it["stage"]) for it in plan["devices"]] == [
        (id, id // 4, id // 2 % 2) for id in range(8)
    ]
    assert shardc("pack", bundle, "--devices", "6-7", "-o", tmp_path / "share").exit_code == 0
    assert sorted(it.name for it in (tmp_path / "share").glob("*.irpa")) == ["device2.irpa", "device3.irpa"]
    assert_generates_as_transformers(bundle, single.with_name("checkpoint"), prompts_of(*range(1, 60, 6)))


def test_requests_go_by_load_and_then_to_their_cached_prefix(bundles):
    first, second = prompts_of(70, 70)
    with sharding.load(bundles[0]) as model:
        engines = model._decoder()[1].engine.engines
        model.generate([first, second], max_new_tokens=2)
        assert [it.totals.prompt_tokens for it in engines] == [70, 70]
        for _ in range(3):
            model.generate([second], max_new_tokens=2)
        assert [it.totals.reused_tokens for it in engines] == [0, 3 * 64]
        model.generate([second] * 8, max_new_tokens=2)
        assert [it.totals.prompt_tokens for it in engines] == [70 + 4 * 70, 4 * 70 + 4 * 70]


def test_they_divide_the_cores(bundles, monkeypatch):
    topology = Topology(tuple(Core(cpu // 4, (cpu,)) for cpu in range(8)), has_nodes=True)
    monkeypatch.setattr("sharding.runtime.device.assignment.own_topology", lambda: topology)
    bound = bind_all(open_bundle(bundles[0]).manifest, {})
    assert {id: (it.share.threads, *it.share.nodes) for id, it in bound.items()} == {0: (4, 0), 1: (4, 1)}


def test_across_processes(bundles):
    asked = [word for prompt in "abcde" for word in ("--prompt", prompt)] + ["--max-new-tokens", "4"]
    with torchrun(2, "run", bundles[0], *asked) as agent:
        stdout, stderr = agent.communicate(timeout=PATIENCE)
    assert (agent.returncode, stdout) == (0, shardc("run", bundles[1], *asked).stdout), stderr


def test_an_encoder_has_them_too():
    results = []
    for bundle in copies("bert", pipeline=1, tensor=1):
        with sharding.load(bundle) as model:
            results.append(model.forward(input_ids=[[3, 4, 5]]))
    assert all(np.array_equal(results[0][name], it) for name, it in results[1].items())
