"""The code for Llama 3 8B and Qwen3-30B-A3B, and what it asks of a card."""

import functools
import re
import sys
from itertools import pairwise

import pytest
import torch

from sharding.compiler.kernels.interface import Attending
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES
from sharding.ir.batch import Rows
from tests.gpu import single_kernels
from tests.gpu.interpreted import card
from tests.gpu.machines import Machine
from tests.gpu.spills import ptx_of, spilled
from tests.support.bundles import export, scratch_folder
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe

pytestmark = pytest.mark.matrix

SHAPES = {"llama": write_sparse_llama, "qwen3_moe": write_sparse_qwen3_moe}
CONTEXT = 131072
# It loads the bundle, and takes one step of so many rows of so many tokens, at the end of the context.
ONE_STEP = f"""
import sys
import numpy as np
from pathlib import Path
from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.engine.pipeline import load_pipeline
bundle, rows, length, pages = open_bundle(Path(sys.argv[1])), *map(int, sys.argv[2:]), {CONTEXT} // 16
row = dict(tokens=[0] * length, start={CONTEXT} - length, count=length, page_table=range(pages))
with load_pipeline(bundle, open_weights(bundle, None), {{}}, PoolSizes(pages)) as pipeline:
    if rows:
        inputs = {{name: np.array([it] * rows, np.int32) for name, it in row.items()}}
        pipeline.submit("prefill", inputs).result()
"""

both_shapes = pytest.mark.parametrize("shape", SHAPES)


@functools.cache
def bundle_of(shape, target):
    """Layers after the third would add no code."""
    folder = scratch_folder()
    weights, limits = SHAPES[shape](folder / "weights", layers=3), {"context": CONTEXT, "batch": 32}
    return export(folder, weights, target=target, dtype="bfloat16", limits=limits)


@functools.cache
def step(shape, target, rows, length):
    machine = Machine("mi300x" if target == "mi300x" else "h100")
    return machine.run(sys.executable, "-c", ONE_STEP, bundle_of(shape, target), rows, length).ended_well()


def launches_of_a_layer(run):
    """From one layer's attention to the next one's."""
    names = [words[1] for _, words in run.calls if words[0] == "launch"]
    first, second = next(pairwise(at for at, name in enumerate(names) if name.startswith("attend_decode")))
    return names[first:second]


@both_shapes
@pytest.mark.parametrize(
    ("target", "marks"), [("h100", ["wgmma"]), ("a100", ["cp.async.cg", "wait_group \t[1-9]"])]
)
@pytest.mark.parametrize(("rows", "length"), [(32, 1), (1, 2048)])
def test_matmuls_of_many_rows_use_the_cards_own_instructions(shape, target, marks, rows, length):
    module = (bundle_of(shape, target) / "device0.vmfb").read_bytes()
    code = {re.search(r"\.entry (\w+)", it)[1]: it for it in ptx_of(module)}
    matmuls = [
        it for it in launches_of_a_layer(step(shape, target, rows, length)) if re.match("linear|experts", it)
    ]
    assert len(matmuls) == {"llama": 4, "qwen3_moe": 5}[shape]
    assert [name for name in matmuls if not all(re.search(mark, code[name]) for mark in marks)] == []


@pytest.mark.parametrize(("shape", "most"), [("llama", 9), ("qwen3_moe", 16)])
@pytest.mark.parametrize(("target", "rows"), [("h100", 1), ("h100", 32), ("mi300x", 8)])
def test_a_decode_step_has_few_launches(shape, most, target, rows):
    launches = launches_of_a_layer(step(shape, target, rows, 1))
    print(len(launches), launches)
    assert len(launches) <= most


@both_shapes
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_chunk_at_the_end_of_the_context_needs_little_memory(shape, target):
    loading, run = step(shape, target, 0, 1), step(shape, target, 1, 256)
    scratch = sum(run.sizes("allocate")) - sum(loading.sizes("allocate"))
    print(f"scratch memory: {scratch / 2**20:.0f} MiB")
    assert 0 < scratch < 128 * 2**20
    assert run.count("allocate") - loading.count("allocate") < 20


@both_shapes
@pytest.mark.parametrize("architecture", FAMILIES)
def test_no_kernel_spills(shape, architecture):
    named = {"sm_80": "a100", "sm_90": "h100", "gfx942": "mi300x"}  # so that the bundles are shared
    target = named.get(architecture, f"{'rocm' if 'gfx' in architecture else 'cuda'}:{architecture}")
    assert (
        spilled((bundle_of(shape, target) / "device0.vmfb").read_bytes(), architecture, overlaps=True) == {}
    )


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("kv_heads", [8, 4])
def test_decode_attention_reads_the_cache_once(monkeypatch, target, kv_heads):
    """It counts every byte that a thread asks for, also of the queries, the page table and the parts."""
    monkeypatch.setattr(single_kernels, "MULTIPROCESSORS", 132)
    cache, group = torch.randn(128, 2, kv_heads, 16, 128).bfloat16(), 32 // kv_heads
    rows = [torch.tensor(it).int() for it in ([0], [2047], [1], [range(128)])]
    given = [torch.randn(1, 1, 32, 128).bfloat16(), cache, torch.arange(32).int() // group, *rows]

    def attend(kernels, queries, cache, kv_head_of, *rows):
        how = Attending(0.1, 0, 0, 0.0, 0, 128, None, None, group=group)
        return kernels.attend(queries, cache, kv_head_of, Rows(*rows), how)

    call = single_kernels.compiled(target, attend, given, [".s", "p", "", "b", "b", "b", "bt"])
    card().machine.logged()
    call(*given)
    ratio = sum(card().machine.logged().sizes("read")) / cache.nbytes
    print(f"{ratio:.3f} of the cache's bytes")
    assert 1 <= ratio <= 1.2
