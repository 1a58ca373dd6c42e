"""The code for Llama 3 8B and Qwen3-30B-A3B, and what it asks of a card."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.machines import Machine
from tests.support.bundles import export
from tests.support.sparse import write_sparse_llama, write_sparse_qwen3_moe

pytestmark = pytest.mark.matrix

SHAPES = {"llama": write_sparse_llama, "qwen3_moe": write_sparse_qwen3_moe}
INSTRUCTION = {"h100": "mma.sync", "mi300x": "v_mfma"}
CONTEXT = 131072
# It loads the bundle, and takes one chunk of the given length at the end of the context.
ONE_CHUNK = f"""
import sys
import numpy as np
from pathlib import Path
from sharding.bundle import open_bundle
from sharding.frontends.fit import open_weights
from sharding.ir.paging import Room
from sharding.runtime.engine.pipeline import load_pipeline
bundle, length, pages = open_bundle(Path(sys.argv[1])), int(sys.argv[2]), {CONTEXT} // 16
row = dict(tokens=[0] * length, start={CONTEXT} - length, count=length, page_table=range(pages))
with load_pipeline(bundle, open_weights(bundle, None), {{}}, Room(pages)) as pipeline:
    if length:
        pipeline.submit("prefill", {{name: np.array([it], np.int32) for name, it in row.items()}}).result()
"""


@pytest.fixture(
    scope="module", params=[(shape, target) for shape in SHAPES for target in INSTRUCTION], ids="-".join
)
def built(request, tmp_path_factory):
    """The target, the bundle, and the assembly of all its kernels. Layers after the third would add none."""
    (shape, target), folder = request.param, tmp_path_factory.mktemp("shape")
    flags = [f"--iree-hal-dump-executable-{it}-to={folder / 'code'}" for it in ("intermediates", "binaries")]
    weights = SHAPES[shape](folder / "weights", layers=3)
    bundle = export(
        folder, weights, target=target, dtype="bfloat16", limits={"context": CONTEXT}, compiler_flags=flags
    )
    (assembly,) = (folder / "code").glob("*.ptx" if target == "h100" else "*.rocmasm")
    return target, bundle, assembly


def run_chunk(built, length):
    return Machine(built[0]).run(sys.executable, "-c", ONE_CHUNK, built[1], length).ended_well()


@pytest.mark.parametrize("length", [256, 1024])
def test_a_chunk_at_the_end_of_the_context(built, length):
    target, _, assembly = built
    loading, run = run_chunk(built, 0), run_chunk(built, length)
    scratch = sum(run.sizes("allocate")) - sum(loading.sizes("allocate"))
    print(f"scratch memory: {scratch / 2**20:.0f} MiB")
    assert 0 < scratch < 256 * 2**20
    assert run.count("allocate") - loading.count("allocate") < 20
    bodies = re.split(r"(?m)^(?:\.visible \.entry (\w+)\(|(\w+):\s*(?:;.*)?$)", assembly.read_text())
    code = {ptx or amd: body for ptx, amd, body in zip(bodies[1::3], bodies[2::3], bodies[3::3], strict=True)}
    launched = [words[1] for _, words in run.calls if words[0] == "launch"]
    products = [name for name in launched if re.match("linear|experts|attend|multiply", name)]
    others = [name for name in products if INSTRUCTION[target] not in code[name]]
    # The head takes one row, and a router multiplies in float32.
    routers = 3 * any(name.startswith("experts") for name in products)
    assert (len(products) - len(others), len(others)) == (3 * 8, 1 + routers)


def test_no_kernel_spills(built):
    target, _, assembly = built
    if target == "mi300x":
        spills = re.findall(r"\.vgpr_spill_count: +(\d+)", assembly.read_text())
    elif shutil.which("ptxas"):
        command = ["ptxas", "-arch=sm_90", "-v", assembly, "-o", assembly.with_suffix(".cubin")]
        spills = re.findall(
            r"(\d+) bytes spill", subprocess.run(command, capture_output=True, text=True).stderr
        )
    else:
        pytest.skip("NVIDIA's ptxas is not installed")
    assert set(spills) == {"0"}
