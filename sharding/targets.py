"""The targets that a stage can be compiled for."""

import functools
import subprocess
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path

from sharding.errors import InputError, Position, ShardcError, did_you_mean

X86_CPUS = (
    *("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"),
    *("haswell", "skylake", "alderlake", "skylake-avx512", "cascadelake", "icelake-server"),
    *("sapphirerapids", "graniterapids", "znver2", "znver3", "znver4", "znver5"),
)
ARM_CPUS = (
    *("aarch64", "cortex-a72", "cortex-a76", "cortex-a78", "neoverse-n1", "neoverse-n2"),
    *("neoverse-v1", "neoverse-v2", "apple-m1", "apple-m2", "apple-m3", "apple-m4"),
)

# The names of each kind of target. An empty name lets the kind stand alone.
NAMES = {
    "cpu": ("", *X86_CPUS, *ARM_CPUS),
    "cuda": tuple(f"sm_{number}" for number in (60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 103, 120, 121)),
    "rocm": (
        *("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101"),
        *("gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
    ),
    "vulkan": ("rdna2", "rdna3", "rdna4", "turing", "ampere", "ada", "valhall4", "adreno", "llvmpipe"),
    "metal": ("",),
}

# Products, by the target that they stand for.
PRODUCTS = {
    "cpu:aarch64": ("arm64",),
    "cpu:neoverse-n1": ("graviton2",),
    "cpu:neoverse-v1": ("graviton3",),
    "cpu:neoverse-v2": ("graviton4", "grace"),
    "cuda:sm_70": ("v100",),
    "cuda:sm_75": ("t4",),
    "cuda:sm_80": ("a100", "a30"),
    "cuda:sm_86": ("a10", "a10g", "a40", "rtx3090"),
    "cuda:sm_89": ("l4", "l40", "l40s", "rtx4090"),
    "cuda:sm_90": ("h100", "h200", "gh200"),
    "cuda:sm_100": ("b200", "gb200"),
    "cuda:sm_120": ("rtx5090",),
    "rocm:gfx908": ("mi100",),
    "rocm:gfx90a": ("mi210", "mi250", "mi250x"),
    "rocm:gfx942": ("mi300a", "mi300x", "mi325x"),
    "rocm:gfx950": ("mi350x", "mi355x"),
    "rocm:gfx1100": ("rx7900xtx", "w7900"),
    "rocm:gfx1201": ("rx9070xt",),
}

# The name of IREE's driver for each kind.
DRIVERS = {"cpu": "local-task", "cuda": "cuda", "rocm": "hip", "vulkan": "vulkan", "metal": "metal"}
# SPIR-V addresses a buffer with 32 bits, so on these drivers a tensor has fewer bytes than this.
LARGEST_TENSOR = {"vulkan": 2**32, "metal": 2**32}
AMX_FEATURES = ("amx-bf16", "amx-tile")
ASK_FOR_TILES = (158, 0x1023, 18)  # Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@dataclass(frozen=True)
class Target:
    kind: str
    name: str = ""
    product: str = field(default="", compare=False)  # the card, if the config names one

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind


def all_targets() -> list[Target]:
    return [Target(kind, name) for kind, names in NAMES.items() for name in names]


@functools.cache
def _spellings() -> dict[str, Target]:
    spellings = {str(target): target for target in all_targets()}
    for spelling, products in PRODUCTS.items():
        target = spellings[spelling]
        for product in products:
            spellings[product] = spellings[f"{target.kind}:{product}"] = replace(target, product=product)
    return spellings


def known_targets() -> list[str]:
    """Every spelling that `parse_target` takes, but for case and spaces."""
    return list(_spellings())


def parse_target(text: str, at: Position | None = None) -> Target:
    spelling = "".join(text.lower().split())
    if target := _spellings().get(spelling):
        return target
    hint: str | None
    if spelling in NAMES:
        example = {"cuda": "sm_80", "rocm": "gfx942", "vulkan": "rdna3"}[spelling]
        hint = f"write `{spelling}:{example}`, say; `shardc targets` lists them all"
        raise InputError(f"target `{text}` needs an architecture", at=at, hint=hint)
    if spelling == "gpu" or spelling.rpartition(":")[2].isdigit():
        hint = "name the architecture, as in `cuda:sm_80` or `mi300x`; `shardc run --device` picks the card"
        raise InputError(f"unknown target `{text}`", at=at, hint=hint)
    # A right name under a wrong or missing kind, as in `hip:gfx942` or `sm_80`, beats any near spelling.
    name = spelling.rpartition(":")[2]
    same_name = [str(target) for target in all_targets() if name and target.name == name]
    hint = f"did you mean `{same_name[0]}`?" if same_name else did_you_mean(spelling, _spellings())
    raise InputError(f"unknown target `{text}`", at=at, hint=hint or "`shardc targets` lists them all")


def check_tensor_size(driver: str, what: str, size: int, hint: str) -> None:
    if size >= (most := LARGEST_TENSOR.get(driver, size + 1)):
        limit = f"on {driver} a tensor must be under {most >> 30} GiB"
        raise InputError(f"{what} would take {size / 2**30:.1f} GiB, but {limit}", hint=hint)


def iree_program(package: str, path: str) -> Path:
    """A native program inside one of IREE's packages, found without importing it."""
    namespace = PathFinder.find_spec("iree")
    spec = namespace and PathFinder.find_spec(package, list(namespace.submodule_search_locations or ()))
    if spec is None or spec.origin is None:
        raise ShardcError(f"the package `{package}` is not installed", hint="install shardc again with pip")
    return Path(spec.origin).parent / path


@functools.cache
def host_features() -> frozenset[str]:
    """This machine's CPU features, in the words that a manifest's targets use."""
    program = iree_program("iree._runtime_libs", "iree-cpuinfo")
    table = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in table.splitlines())
    return frozenset(row[0] for row in rows if row[1:] == ["1"])
