"""Manifests of earlier versions, brought to the current one as they are read."""

from dataclasses import replace
from typing import Any

from sharding.bundle.manifest import VERSION, Device, Manifest, Stage
from sharding.bundle.repeats import fold_experts, with_devices

# What version 1 put before the config's own flags, one of each at most.
_TARGET_FLAGS = (
    *("--iree-hal-target-device", "--iree-hal-local-target-device-backends", "--iree-llvmcpu-target-triple"),
    *("--iree-llvmcpu-target-cpu", "--iree-llvmcpu-target-cpu-features", "--iree-cuda-target"),
    *("--iree-rocm-target", "--iree-vulkan-target", "--iree-metal-compile-to-metallib"),
)
_WITH_PTX_FLAG = ("sm_89", "sm_120", "sm_121")


def migrate(manifest: Manifest) -> Manifest:
    """Versions 1 and 2 stay without `step`, which the runtime then makes of `prefill` and `decode`."""
    return replace(_from_version_1(manifest) if manifest.version == 1 else manifest, version=VERSION)


def _from_version_1(manifest: Manifest) -> Manifest:
    """It kept no rules, but its parameters' pieces tell where they put each weight."""
    model = replace(manifest.model, front_end="module" if manifest.model.factory else "builtin")
    stages = list(map(_stage_config, manifest.stages))
    config = {"version": 1, "dtype": model.dtype, "limits": manifest.limits, "stages": stages}
    return with_devices(replace(manifest, model=model, config=config), _with_folded_experts)


def _stage_config(stage: Stage) -> dict[str, Any]:
    flags = list(stage.target.flags)
    ptx = ("--iree-cuda-target-features",) * (stage.target.architecture in _WITH_PTX_FLAG)
    for name in (*_TARGET_FLAGS, *ptx):
        if flags and flags[0].startswith(f"{name}="):
            del flags[0]
    return {
        "layers": "{}-{}".format(*stage.layers),
        "devices": [device.id for device in stage.devices],
        "target": stage.target.name,
        "compiler_flags": flags,
    }


def _with_folded_experts(device: Device) -> Device:
    return replace(
        device, parameters=tuple(replace(it, pieces=fold_experts(it.pieces)) for it in device.parameters)
    )
