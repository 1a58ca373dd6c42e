"""AMX through whole models, and how much a decoding step gives each of 64 cores to do."""

import json
import math
import operator
import re
from collections import defaultdict
from dataclasses import replace

import pytest

from sharding.bundle import open_bundle
from sharding.compiler.iree.flags import resolve_target
from sharding.errors import ShardcError
from sharding.runtime.device import compatibility
from sharding.targets import AMX_FEATURES, parse_target
from tests.support.amx import on_x86, use_amx
from tests.support.bundles import export
from tests.support.cli import shardc
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe
from tests.support.tiny_models import write_tiny

CORES = 64
_ARITHMETIC = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "minsi": min, "maxsi": max}
_ARITHMETIC |= {"divui": operator.floordiv, "select": lambda holds, first, second: first if holds else second}
_ARITHMETIC |= {"cmpi uge,": operator.ge, "cmpi ult,": operator.lt}


def waves(text):
    """The kernels of a layer at one token, with their workgroups. Those of one wave run at once."""
    body = re.search(r"util\.func private @layer0\((.*?)\n}", text, re.DOTALL)[1]
    numbers, depths, found = defaultdict(lambda: 1), defaultdict(int), defaultdict(dict)
    for results, operation in re.findall(r"^ *(%.*?) = (.*)", body, re.MULTILINE):
        operands = re.findall(r"%\w+", operation)
        depth = max((depths[it] for it in operands), default=0)
        if constant := re.match(r"arith\.constant (\d+) : index", operation):
            numbers[results] = int(constant[1])
        elif "@cores" in operation:
            numbers[results] = CORES
        elif arithmetic := re.match(r"arith\.(cmpi \w+,|\w+) %.*index", operation):
            numbers[results] = _ARITHMETIC[arithmetic[1]](*(numbers[it] for it in operands))
        elif launch := re.match(r"flow\.dispatch @kernels::@([a-z_]+)", operation):
            found[depth][results] = launch[1], math.prod(numbers[it] for it in operands[:3])
            depth += 1
        elif operation.startswith("linalg.generic"):
            found[depth][results] = "left to IREE", 1
            depth += 1
        depths.update(dict.fromkeys(results.split(", "), depth))
    return [list(found[depth].values()) for depth in sorted(found)]


@pytest.mark.parametrize(
    ("write", "most"),
    [
        pytest.param(lambda folder: write_sparse_llama(folder, layers=2), 12, id="8B"),
        pytest.param(lambda folder: write_sparse_qwen3_moe(folder, layers=2), 20, id="30B-A3B"),
    ],
)
def test_a_decoding_layer_has_few_barriers_and_work_for_every_core(tmp_path, write, most):
    write(tmp_path / "model")
    bundle = export(tmp_path, "model", "--emit-mlir", target="cpu:sapphirerapids", dtype="bfloat16")
    found = waves((bundle / "device0.mlir").read_text())
    assert len(found) <= most, found
    heavy = [it for it in found if {name for name, _ in it} & {"linear", "experts", "attend_in_parts"}]
    counts = sorted(sum(count for _, count in wave) for wave in heavy)
    assert len(counts) >= 5
    # Only the router, which has 128 outputs, is cut more coarsely.
    assert counts[len(counts) > 5] >= CORES, found
    assert set(AMX_FEATURES) <= set(open_bundle(bundle).manifest.stages[0].target.features)


@on_x86
def test_experts_and_attention_on_amx_match_the_unsharded_model(tmp_path, monkeypatch):
    products = use_amx(monkeypatch)
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 96, "num_hidden_layers": 2}
    write_tiny(tmp_path / "model", "qwen3_moe", **sizes)
    bundle, before = export(tmp_path, "model", dtype="bfloat16", parallel={"tensor": 2}), products()
    assert json.loads(shardc("verify", bundle, "--json").stdout)["ok"]
    assert before is None or products() > before


@pytest.mark.parametrize(("dtype", "has_amx"), [("bfloat16", True), ("float32", False), ("float16", False)])
def test_only_bfloat16_needs_amx(dtype, has_amx):
    features = resolve_target(parse_target("cpu:graniterapids"), dtype=dtype).record.features
    assert ("amx-bf16" in features) == has_amx


@on_x86
def test_a_machine_that_refuses_the_tile_registers_gets_a_message(monkeypatch):
    target = resolve_target(parse_target("cpu:sapphirerapids")).record
    monkeypatch.setattr(compatibility, "host_features", lambda: set(target.features))
    monkeypatch.setattr(compatibility, "ASK_FOR_TILES", (158, 0x1023, 63))  # there is no such state
    with pytest.raises(ShardcError, match="uses AMX, but Linux refuses its registers: Invalid argument"):
        compatibility.check_cpu(0, target)
    compatibility.check_cpu(0, replace(target, features=("avx2",)))
