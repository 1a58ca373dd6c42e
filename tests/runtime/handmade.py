"""A bundle from hand-written MLIR, for what no export would contain: faults, odd types and any driver.

Two stages of `ranks` devices:  y = sum over r of x * first[r];  output[r] = y * second[r] * keep.
"""

import functools
import platform
from importlib import metadata

import iree.compiler
import numpy as np
from safetensors.numpy import save_file

from sharding.bundle import manifest as m
from sharding.bundle import open_bundle
from sharding.bundle.folder import write_manifest
from sharding.bundle.reading import sha256_of

WIDTH = 16
_FLAGS = {
    "cuda": ("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
    "local-task": (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-target-cpu=generic",
    ),
    "vulkan": ("--iree-hal-target-device=vulkan", "--iree-vulkan-target=rdna3"),
}
_SCALE = """
  util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<1x16xf32>
  util.func private @scale(%x: !rows) -> !rows {
    %w = util.global.load @w : tensor<1x16xf32>
    %zero = arith.constant 0 : index
    %y = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
        ins(%x : !rows) outs(%x : !rows) {
      ^bb0(%a: f32, %unused: f32):
        %column = linalg.index 1 : index
        %b = tensor.extract %w[%zero, %column] : tensor<1x16xf32>
        %product = arith.mulf %a, %b : f32
        linalg.yield %product : f32
    } -> !rows
    util.return %y : !rows
  }
"""
_STAGES = (
    """
  util.func private @comm.all_reduce(!rows) -> !rows
  util.func public @forward(%x: !rows) -> !rows {
    %part = util.call @scale(%x) : (!rows) -> !rows
    %y = util.call @comm.all_reduce(%part) : (!rows) -> !rows
    util.return %y : !rows
  }
""",
    """
  util.func private @comm.all_gather(!rows) -> tensor<?x?x16xf32>
  util.func public @forward(%y: !rows, %keep: !mask) -> tensor<?x?x16xf32> {
    %scaled = util.call @scale(%y) : (!rows) -> !rows
    %factors = arith.uitofp %keep : !mask to !rows
    %kept = arith.mulf %scaled, %factors : !rows
    %all = util.call @comm.all_gather(%kept) : (!rows) -> tensor<?x?x16xf32>
    util.return %all : tensor<?x?x16xf32>
  }
""",
)


@functools.cache
def compiled(stage, driver="local-task", batch="?"):
    """With a number as `batch`, the module fails on any other."""
    source = f"""
        #all = affine_map<(row, column) -> (row, column)>
        !rows = tensor<{batch}x16xf32>
        !mask = tensor<{batch}x16xi1>
        module @module {{ {_SCALE} {_STAGES[stage]} }}
    """
    return iree.compiler.compile_str(source, extra_args=list(_FLAGS[driver]))


def weights(ranks, seed=0):
    random = np.random.default_rng(seed)
    return {key: random.standard_normal((ranks, WIDTH), np.float32) for key in ("first", "second")}


def inputs(batch=3):
    random = np.random.default_rng(1)
    return {
        "x": random.standard_normal((batch, WIDTH), np.float32),
        "keep": random.random((batch, WIDTH)) < 0.7,
    }


def expected(stored, given):
    y = sum(given["x"] * row for row in stored["first"])
    return np.stack([y * row * given["keep"] for row in stored["second"]])


def write_bundle(folder, *, ranks=2, driver="local-task", ids=None, modules=None):
    """Write `folder`/bundle and `folder`/model.safetensors. `modules` replaces some devices' by id."""
    (folder / "bundle").mkdir(parents=True)
    save_file(weights(ranks), folder / "model.safetensors")
    ids = ids or range(2 * ranks)

    def device(stage, rank):
        id = ids[stage * ranks + rank]
        path = folder / "bundle" / f"device{id}.vmfb"
        path.write_bytes((modules or {}).get(id) or compiled(stage, driver))
        piece = m.Piece(("first", "second")[stage], ((rank, rank + 1), (0, WIDTH)), (0, 0))
        parameter = m.Parameter("w", "float32", (1, WIDTH), (piece,))
        return m.Device(id, m.File(path.name, sha256_of(path)), (parameter,), ())

    x, keep = m.InputSpec("x", "float32", ("batch", WIDTH)), m.InputSpec("keep", "bool", ("batch", WIDTH))
    y, output = m.TensorSpec("y", "float32", x.shape), m.TensorSpec("output", "float32", (ranks, *x.shape))
    target = m.Target(driver, driver, platform.machine(), (), _FLAGS[driver])
    signatures = (((x,), (y,), ("comm.all_reduce",)), ((y, keep), (output,), ("comm.all_gather",)))
    manifest = m.Manifest(
        m.VERSION,
        metadata.version("shardc"),
        metadata.version("iree-base-compiler"),
        m.Model("custom", "forward", "float32", {}, (x, keep), (output,), front_end="module"),
        {"batch": 4},
        m.Weights(
            "../model.safetensors", dict.fromkeys(weights(ranks), m.Stored("float32", (ranks, WIDTH))), {}
        ),
        tuple(
            m.Stage((stage, stage), target, *signatures[stage], tuple(device(stage, r) for r in range(ranks)))
            for stage in range(2)
        ),
    )
    write_manifest(folder / "bundle", manifest)
    return open_bundle(folder / "bundle")
