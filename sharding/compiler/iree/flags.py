"""What a target means to the compiler: its flags, and the machine that the code will need."""

import functools
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from sharding.bundle import manifest
from sharding.compiler.iree.diagnostics import flag_error, summary
from sharding.compiler.iree.driver import compiler_program
from sharding.compiler.kernels.tensor_cores.tiles import FAMILIES
from sharding.errors import InputError, ShardcError
from sharding.targets import AMX_FEATURES, ARM_CPUS, DRIVERS, Target

# IREE has no description of these cards. Their driver translates the plain kernels' older PTX as it loads.
_CUDA_STAND_INS = {"sm_90": "sm_80", "sm_100": "sm_80", "sm_103": "sm_80"}
_TRITON = "3.7"  # `triton_source/__main__.py` calls the stages of this release
# The first version of PTX that knows an architecture, where IREE's default does not.
_PTX_VERSIONS = {"sm_89": 78, "sm_120": 87, "sm_121": 88}

# The CPU features that generated code gains from, and that `host_features` can look for before it runs.
_CHECKED_FEATURES = {
    *("sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"),
    *("avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw", "avx512vbmi", "avx512vbmi2"),
    *("avx512vnni", "avx512bf16", "avx512fp16", *AMX_FEATURES),
    *("lse", "fullfp16", "fp16fml", "dotprod", "i8mm", "bf16", "sve", "sve2"),
}
# Those that x86 CPUs gained no later than the checked ones beside which they appear.
_COMPANION_FEATURES = {
    *("64bit", "x87", "cmov", "cx8", "cx16", "fxsr", "mmx", "sse", "sse2", "sahf", "popcnt", "crc32"),
    *("xsave", "bmi", "bmi2", "lzcnt", "movbe"),
}

_TARGET_FLAGS = {
    *("iree-hal-target-device", "iree-hal-target-backends", "iree-hal-local-target-device-backends"),
    *("iree-llvmcpu-target-cpu", "iree-llvmcpu-target-cpu-features", "iree-llvmcpu-target-triple"),
    *("iree-cuda-target", "iree-rocm-target", "iree-hip-target", "iree-vulkan-target"),
}
_OUTPUT_FLAGS = {"o", "output-format", "compile-to", "compile-from", "compile-mode", "version"}
_CPU_DEVICE = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")


@dataclass(frozen=True)
class Machine:
    record: manifest.Target
    from_host: bool = False  # the code is for the CPU that exports it, and may run on no other
    lanes: int = 1  # float32 values in a CPU's vector register
    registers: int = 0  # how many of those it has
    is_amd: bool = False
    triton: str = ""  # the release and architecture of its tensor-core kernels, which no flag shows
    warning: str = ""

    @property
    def flags(self) -> tuple[str, ...]:
        return self.record.flags

    @property
    def is_cpu(self) -> bool:
        return self.record.driver == DRIVERS["cpu"]

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether it is a CPU that does so faster than float32."""
        features = self.record.features
        return "amx-bf16" in features or "bf16" in features or ("avx512bf16" in features and self.is_amd)


@dataclass(frozen=True)
class _Cpu:
    name: str
    architecture: str
    features: dict[str, bool]  # those that the name implies or the host has; false if switched off again
    vector_bytes: int

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in _CHECKED_FEATURES if self.features.get(name)))


def resolve_target(target: Target, extra_flags: Sequence[str] = (), dtype: str = "bfloat16") -> Machine:
    """Settle a target, and refuse flags that the compiler would, before anything is traced."""
    extra = tuple(extra_flags)
    for flag in extra:
        _check_flag(flag)
    return _resolve_cpu(target, extra, dtype) if target.kind == "cpu" else _resolve_gpu(target, extra, dtype)


def _check_flag(flag: str) -> None:
    name = flag.lstrip("-").partition("=")[0]
    if not flag.startswith("-") or not name or "\0" in flag:
        raise InputError(
            f"`{flag}` in `compiler_flags` is not a flag", hint="write each as one item: `--name=value`"
        )
    if name in _TARGET_FLAGS:
        raise InputError(f"`{flag}` in `compiler_flags` would change the target", hint="set `target` instead")
    if name in _OUTPUT_FLAGS or name.startswith("help"):
        raise InputError(
            f"with `{flag}` in `compiler_flags` the compiler would give no module",
            hint="remove it; `shardc export --emit-mlir` keeps the compiler's input",
        )


def _resolve_gpu(target: Target, extra: tuple[str, ...], dtype: str) -> Machine:
    driver, architecture = DRIVERS[target.kind], _CUDA_STAND_INS.get(target.name, target.name)
    if target.kind == "metal":
        # Only Apple's tools build a .metallib, so the module holds source, which Metal compiles as it loads.
        architecture, flags = "msl", ["--iree-metal-compile-to-metallib=false"]
    else:
        flags = [f"--iree-{target.kind}-target={architecture}"]
    if architecture in _PTX_VERSIONS:
        flags.append(f"--iree-cuda-target-features=+ptx{_PTX_VERSIONS[architecture]}")
    all_flags = (f"--iree-hal-target-device={driver}", *flags, *extra)
    if extra:
        _describe(all_flags)
    machine = Machine(manifest.Target(str(target), driver, architecture, (), all_flags))
    if target.name not in FAMILIES or dtype == "float32":
        return machine
    if not (release := _triton_release()).startswith(f"{_TRITON}."):
        lack = f"Triton {release} is installed, and not {_TRITON}" if release else "Triton is not installed"
        remedy = "`pip install 'shardc[gpu]'` and export again"
        return replace(machine, warning=f"no tensor cores are used, which is slow: {lack}; {remedy}")
    record = replace(machine.record, architecture=target.name)
    return replace(machine, record=record, triton=f"{release} for {target.name}")


def _triton_release() -> str:
    """torch's build for ROCm brings the same package under a name of its own."""
    found = (it for name in ("triton", "triton-rocm") for it in metadata.distributions(name=name))
    return next((it.version for it in found), "")


def _resolve_cpu(target: Target, extra: tuple[str, ...], dtype: str) -> Machine:
    if target.name:
        name = "generic" if target.name == "aarch64" else target.name
        cpu = _ask_about_cpu(_cpu_flags(name, "aarch64" if target.name in ARM_CPUS else "x86_64"))
    else:
        cpu = _ask_about_cpu((*_CPU_DEVICE, "--iree-llvmcpu-target-cpu=host"))
    if dtype != "bfloat16":  # it has no use for AMX, so it should run where that is missing or refused
        cpu = replace(
            cpu, features={name: on and name not in AMX_FEATURES for name, on in cpu.features.items()}
        )
    flags = (*_cpu_flags(cpu.name, cpu.architecture), *_feature_flags(cpu), *extra)
    if extra:
        cpu = _ask_about_cpu(flags)
    return Machine(
        manifest.Target(str(target), DRIVERS["cpu"], cpu.architecture, cpu.needed, flags),
        from_host=not target.name,
        lanes=cpu.vector_bytes // 4,
        registers=16 if cpu.architecture == "x86_64" and "avx512f" not in cpu.needed else 32,
        is_amd="sse4a" in cpu.features,  # no other maker's CPU has it
    )


def _cpu_flags(name: str, architecture: str) -> tuple[str, ...]:
    triple = f"{architecture}-unknown-unknown-eabi-elf"
    return (*_CPU_DEVICE, f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={name}")


def _feature_flags(cpu: _Cpu) -> tuple[str, ...]:
    """Switch off what the CPU's name implies but the host lacks, and on x86 what no check could look for.

    Code that used such a feature would die of an illegal instruction where it should be refused.
    """
    allowed = _CHECKED_FEATURES | _COMPANION_FEATURES if cpu.architecture == "x86_64" else cpu.features
    dropped = sorted(name for name, on in cpu.features.items() if not on or name not in allowed)
    changes = [f"+{name}" for name in cpu.needed] + [f"-{name}" for name in dropped]
    return (f"--iree-llvmcpu-target-cpu-features={','.join(changes)}",) if changes else ()


def _ask_about_cpu(flags: tuple[str, ...]) -> _Cpu:
    description = _describe(flags)
    fields = dict(re.findall(r'(\w+) = "?([\w.,+-]*\w)', description))
    features: dict[str, bool] = {}
    for change in filter(None, fields.get("cpu_features", "").split(",")):
        if change.startswith("+") or change[1:] in features:
            features[change[1:]] = change.startswith("+")
    architecture = fields["target_triple"].partition("-")[0].replace("arm64", "aarch64")
    return _Cpu(fields["cpu"], architecture, features, int(fields["native_vector_size"]))


@functools.cache
def _describe(flags: tuple[str, ...]) -> str:
    """An empty module with the target that the compiler makes of these flags. It takes some 40 ms."""
    result = subprocess.run(
        [compiler_program(), "-", "--compile-to=preprocessing", *flags],
        input="module {}",
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode or "#hal.device.target" not in result.stdout:
        cause = summary(result.stderr) or f"exit status {result.returncode}"
        raise flag_error(result.stderr) or ShardcError(f"the compiler cannot set up the target: {cause}")
    return result.stdout
