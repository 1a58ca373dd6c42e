import platform

import pytest

from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.flags import resolve_target
from sharding.compiler.stage_mlir import vector_unit_of
from sharding.errors import InputError, Position
from sharding.targets import Target, all_targets, host_features, known_targets, parse_target
from tests.support.sweeps import swept

SQUARE = b"""
func.func @square(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.mulf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


def compile_for(target):
    with Compiler(1) as compiler:
        return compiler.run(SQUARE, resolve_target(target).flags, str(target))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("CPU", "cpu"),
        (" cuda : SM_80 ", "cuda:sm_80"),
        ("H100", "cuda:sm_90"),
        ("rocm:mi300x", "rocm:gfx942"),
    ],
)
def test_spellings_are_normalised(text, meant):
    assert str(parse_target(text)) == meant


@pytest.mark.parametrize(("cpu", "streams"), [("znver5", 4), ("znver3", 4), ("sapphirerapids", 8)])
def test_how_memory_is_read_follows_the_target_and_not_the_host(cpu, streams):
    assert vector_unit_of(resolve_target(parse_target(f"cpu:{cpu}"))).streams == streams


def test_every_known_spelling_names_a_listed_target():
    assert set(map(parse_target, known_targets())) == set(all_targets())


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("cuda:sm80", "did you mean `cuda:sm_80`?"),
        (
            "gpu",
            "name the architecture, as in `cuda:sm_80` or `mi300x`; `shardc run --device` picks the card",
        ),
        ("hip:gfx942", "did you mean `rocm:gfx942`?"),
        ("sm_90", "did you mean `cuda:sm_90`?"),
        ("cpu:x86_64_v3", "did you mean `cpu:x86-64-v3`?"),
        ("cuda", "write `cuda:sm_80`, say; `shardc targets` lists them all"),
        ("", "`shardc targets` lists them all"),
    ],
)
def test_an_unknown_target_is_refused_with_the_nearest(text, hint):
    at = Position("plan.yaml", 3)
    with pytest.raises(InputError) as caught:
        parse_target(text, at)
    assert (caught.value.hint, caught.value.at) == (hint, at)


@pytest.mark.parametrize(
    "target", [swept(it) if at % 4 else it for at, it in enumerate(all_targets())], ids=str
)
def test_every_listed_target_compiles(target):
    assert b"square" in compile_for(target)


def test_a_card_that_iree_lacks_gets_older_ptx_and_the_record_says_so():
    target = parse_target("h100")
    record = resolve_target(target).record
    assert (record.name, record.driver, record.architecture) == ("cuda:sm_90", "cuda", "sm_90")
    assert resolve_target(target, dtype="float32").record.architecture == "sm_80"
    assert b".target sm_80" in compile_for(target)


def test_plain_cpu_is_this_machine_spelled_out():
    machine = resolve_target(Target("cpu"))
    assert (machine.is_cpu, machine.from_host) == (True, True)
    assert machine.record.architecture == platform.machine().replace("arm64", "aarch64")
    assert not any("host" in flag for flag in machine.flags)
    assert set(machine.record.features) <= host_features()
    assert set(machine.record.features) >= host_features() & {"avx2", "fma", "avx512f", "dotprod"}


@pytest.mark.parametrize(
    ("name", "architecture", "feature", "lanes", "registers"),
    [
        ("x86-64-v2", "x86_64", "sse4.2", 4, 16),
        ("x86-64-v3", "x86_64", "avx2", 8, 16),
        ("x86-64-v4", "x86_64", "avx512f", 16, 32),
        ("neoverse-n1", "aarch64", "dotprod", 4, 32),
    ],
)
def test_a_named_cpu_has_its_own_vector_unit(name, architecture, feature, lanes, registers):
    machine = resolve_target(Target("cpu", name))
    assert (machine.record.architecture, machine.lanes, machine.registers) == (architecture, lanes, registers)
    assert feature in machine.record.features
    assert not machine.from_host


def test_code_uses_no_vector_feature_that_the_record_leaves_out():
    changes = resolve_target(Target("cpu", "alderlake")).flags[-1].partition("=")[2].split(",")
    assert {"+avx2", "-gfni", "-avxvnni"} <= set(changes)


@pytest.mark.parametrize("target", ["cpu", "a100"])
def test_extra_flags_come_last_and_are_checked_at_once(target):
    assert resolve_target(parse_target(target), ["--iree-opt-level=O3"]).flags[-1] == "--iree-opt-level=O3"
    with pytest.raises(InputError, match="'O9' value not a valid optimization level"):
        resolve_target(parse_target(target), ["--iree-opt-level=O9"])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("model.mlir", "is not a flag"),
        ("--iree-llvmcpu-target-cpu=znver5", "would change the target"),
        ("-o=elsewhere", "would give no module"),
        ("--help-hidden", "would give no module"),
    ],
)
def test_flags_that_would_falsify_the_bundle_are_refused(flag, cause):
    with pytest.raises(InputError, match=cause):
        resolve_target(Target("cpu"), [flag])
