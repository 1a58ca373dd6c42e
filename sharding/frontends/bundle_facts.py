"""What `inspect` says of a bundle. It reads the manifest, and no module or archive."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Device, Stage
from sharding.bundle.reference import carried_reference
from sharding.bundle.weights import weights_identity
from sharding.errors import ShardcError
from sharding.frontends.fit import weights_unless_packed


def bundle_document(bundle: Bundle) -> dict[str, Any]:
    manifest, identity = bundle.manifest, None
    with suppress(ShardcError):  # the checkpoint need not be at hand
        identity = weights_identity(bundle, weights_unless_packed(bundle, None))
    return {
        "bundle": bundle.source.location if bundle.source else str(bundle.folder),
        "shardc": manifest.shardc,
        "iree": manifest.iree,
        "family": manifest.model.family,
        "kind": manifest.model.kind,
        "layers": manifest.stages[-1].layers[1] + 1,
        "dtype": manifest.model.dtype,
        "limits": manifest.limits,
        "weights": {
            "location": manifest.weights.location,
            "adapter": manifest.weights.adapter,
            "quantize": (manifest.config or {}).get("quantize"),
            "identity": identity,
        },
        "weight_bytes": sum(map(_weight_bytes, manifest.devices)),
        "packed": bundle.packed,
        "reference": carried_reference(bundle) is not None,
        "replicas": manifest.replicas,
        "stages": [_stage(bundle, stage) for stage in manifest.stages],
    }


def _stage(bundle: Bundle, stage: Stage) -> dict[str, Any]:
    return {
        "layers": list(stage.layers),
        "target": stage.target.name,
        "architecture": stage.target.architecture,
        "devices": [_device(bundle, device) for device in stage.devices],
        "experts": stage.experts and _stage(bundle, stage.experts),
    }


def _weight_bytes(device: Device) -> int:
    return sum(math.prod(it.shape) * np.dtype(it.dtype).itemsize for it in device.parameters if it.pieces)


def _device(bundle: Bundle, device: Device) -> dict[str, Any]:
    module = bundle.folder / device.module.name
    return {
        "id": device.id,
        "weight_bytes": _weight_bytes(device),
        "module_bytes": module.stat().st_size if module.is_file() else None,
        "packed": device.archive is not None,
    }
