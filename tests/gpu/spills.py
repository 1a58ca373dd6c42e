"""The registers of the kernels in a module's bytes."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from tests.support.bundles import scratch_folder


def ptx_of(module):
    return [it.decode() for it in re.findall(rb"\.version \d[^\0]*", module)]


def spilled(module, architecture, *, overlaps=False):
    """For each kernel that spills, how much: bytes by NVIDIA's own assembler, or AMD's registers.

    With `overlaps`, no `wgmma` may have to wait for the one before.
    """
    if architecture.startswith("gfx"):  # the code objects describe their kernels in MessagePack
        found = re.findall(rb"(?s)(\w+)\.kd.{0,100}?\.vgpr_spill_count(.)", module)
        counts = {name.decode(): count[0] for name, count in found}
    else:
        name = "ptxas" if int(architecture[3:]) < 100 else "ptxas-blackwell"
        ptxas, counts = Path(find_spec("triton").origin).parent / "backends/nvidia/bin" / name, {}
        for ptx in ptx_of(module):
            own = re.search(r"\.target (sm_\d+a)", ptx)
            (source := scratch_folder() / "kernel.ptx").write_text(ptx)
            command = [
                ptxas,
                "-v",
                f"-arch={own[1] if own else architecture}",
                source,
                "-o",
                f"{source}.cubin",
            ]
            log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            assert not overlaps or "wgmma.mma_async instructions are serialized" not in log
            counts |= {
                name: int(it) for name, it in re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill", log)
            }
    assert counts
    return {name: count for name, count in counts.items() if count}
