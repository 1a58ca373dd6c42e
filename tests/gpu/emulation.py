"""A GPU's kernels compiled for the CPU. Their text stays, but for what `stand_ins/threads.c` does instead."""

import functools
import re

from iree.runtime.flags import parse_flags

from sharding.compiler.iree.one_submission import in_one_submission
from sharding.compiler.kernels.gpu.cards import Card
from sharding.compiler.kernels.gpu.launches import GpuKernels
from sharding.runtime.device import hal
from sharding.runtime.device.cores import Core, Topology
from tests.gpu.machines import build
from tests.support.bundles import scratch_folder

CARDS = {"h100": Card("cuda", "sm_80"), "t4": Card("cuda", "sm_75"), "mi300x": Card("hip", "gfx942")}
CARDS |= {"rx7900xtx": Card("hip", "gfx1100")}
_UNSET = 'sym_visibility = "private", initial_value, alignment = 16'


class Emulated(GpuKernels):
    def definitions(self, *given):
        return re.sub(
            r"builtin\.module \{\n(.*?)\n  return\n", _for_cpu, super().definitions(*given), flags=re.DOTALL
        )


def _for_cpu(kernel):
    text, threads = kernel[1], re.search(r"workgroup_size = \[(\d+)", kernel[1])[1]
    declared = {
        "func.func private @spawn(i64, !llvm.ptr) -> i64",
        "func.func private @shuffle(f32, i32, i32) -> f32",
        "func.func private @barrier()",
        "func.func private @finish()",
    }

    def shared(found):
        name, type = found[1], found[2]
        declared.add(
            f'"memref.global"() <{{sym_name = "shared{name[1:]}", type = {type}, {_UNSET}}}> : () -> ()'
        )
        return f"{name} = memref.get_global @shared{name[1:]} : {type}"

    def instruction(found):
        declared.add(f'func.func private @"{found[1]}"{found[3]}')
        return f'func.call @"{found[1]}"{found[2]} : {found[3]}'

    start = f"""%level = arith.constant 0 : i32
        %frame = llvm.call_intrinsic "llvm.frameaddress"(%level) : (i32) -> !llvm.ptr
        %threads = arith.constant {threads} : i64
        %thread = func.call @spawn(%threads, %frame) : (i64, !llvm.ptr) -> i64
        \\1 = arith.index_cast %thread : i64 to index"""
    for pattern, replacement in [
        (r"attributes \{translation_info = .*>\}", ""),
        (r", #gpu\.address_space<workgroup>", ""),
        (r'(%\w+) = "memref\.alloc".* -> (.*)', shared),
        (r'llvm\.call_intrinsic "llvm\.(.*)"(\(.*?\)) : (.*)', instruction),
        (
            r"(%\w+), %\w+ = gpu\.shuffle xor (.*) : f32",
            r"\1 = func.call @shuffle(\2) : (f32, i32, i32) -> f32",
        ),
        # IREE puts a call's arguments on the stack anew in every turn of a loop.
        (
            r"(%\w+) = func\.call .*",
            r"\1_top = llvm.intr.stacksave : !llvm.ptr\n\g<0>\nllvm.intr.stackrestore \1_top : !llvm.ptr",
        ),
        (r"gpu\.barrier", "func.call @barrier() : () -> ()"),
        (r"(%\w+) = gpu\.thread_id .*", start),
    ]:
        text = re.sub(pattern, replacement, text)
    return "\n".join(
        ["builtin.module {", *sorted(declared), text, "func.call @finish() : () -> ()", "return\n"]
    )


@functools.cache
def load_plugin():
    """For the CPU drivers that are made from now on."""
    plugin = build("threads.c", scratch_folder() / "threads.so", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
    parse_flags(f"--executable_plugin={plugin}")
    hal._driver.cache_clear()


def emulate(monkeypatch, card):
    """Until the test ends, `target: cpu` gets this card's kernels. It gives settings for the config."""
    load_plugin()
    # Shared memory is a global, so workgroups must take turns.
    monkeypatch.setattr("sharding.runtime.device.assignment.own_topology", lambda: Topology((Core(0, ()),)))
    monkeypatch.setattr("sharding.runtime.device.loaded.share_memory", lambda *_: None)  # a CPU kernel
    monkeypatch.setattr("sharding.compiler.stage_mlir._kernels_for", lambda machine: Emulated(CARDS[card]))
    monkeypatch.setattr(
        "sharding.compiler.iree.one_submission.in_one_submission",
        lambda code, _: in_one_submission(code, CARDS[card].driver),
    )
    # The flag does nothing but keep each card's stages apart in the compile cache.
    return {"compiler_flags": [f"--iree-scheduling-dump-statistics-file={card}"]}
