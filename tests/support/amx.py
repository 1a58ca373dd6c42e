"""Real AMX instructions on any x86 CPU: its own unit if it has one, and else the definitions in `amx.c`."""

import ctypes
import functools
import platform
from dataclasses import replace
from pathlib import Path

import pytest

from sharding.compiler.iree import flags
from sharding.compiler.kernels.cpu.vectors import VectorUnit
from sharding.targets import AMX_FEATURES, host_features
from tests.gpu.machines import build
from tests.support.bundles import scratch_folder
from tests.support.plain_instructions import use_plain_instructions

AMX = VectorUnit(16, 32, ("avx512bw", "avx512vnni", "avx512bf16", *AMX_FEATURES))
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")


@functools.cache
def _library():
    return ctypes.CDLL(build(Path(__file__).with_name("amx.c"), scratch_folder() / "amx.so", "-O3"))


def use_amx(monkeypatch):
    """Until the test ends, `target: cpu` has AMX. It gives a function that counts the products so far."""
    if set(AMX_FEATURES) <= host_features():
        return lambda: None
    ask = flags._ask_about_cpu

    def with_amx(given):
        cpu = ask(given)
        return replace(cpu, features=cpu.features | dict.fromkeys(AMX_FEATURES, True))

    _library().catch_tile_instructions()
    monkeypatch.setattr(flags, "_ask_about_cpu", with_amx)
    use_plain_instructions(monkeypatch)
    monkeypatch.setattr("sharding.compiler.stage_mlir.vector_unit_of", lambda _: AMX)
    monkeypatch.setattr("sharding.runtime.device.assignment.check_cpu", lambda *_: None)
    return lambda: ctypes.c_long.in_dll(_library(), "products").value
