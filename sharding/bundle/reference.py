"""The file of `verify --record`: calls of a bundle, with what the unsharded model gives for them.

It is a safetensors file. `verify/recording.py` fills and reads its arrays; here is what `pack` needs to know.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from sharding.bundle.manifest import File, Manifest
from sharding.bundle.reading import Bundle
from sharding.errors import InputError
from sharding.files import key_of

REFERENCE = "reference.record"  # in a packed bundle; as `.safetensors`, it would pass for a checkpoint
MARK = "shardc_reference"
VERSION = 1
RECORD_HINT = "write one for this bundle with `shardc verify DIR --record FILE`"


@dataclass(frozen=True)
class Heading:
    version: int
    interface: str  # `interface_of` the bundle that it was recorded for
    weights: str | None  # their identity


def interface_of(manifest: Manifest) -> str:
    """Equal for bundles that take the same calls and hand on the same results, on whatever devices."""
    stages = [
        (it.layers, [repr(it.signature(name)) for name in manifest.model.functions]) for it in manifest.stages
    ]
    limits = {name: it for name, it in manifest.limits.items() if name != "snapshots"}
    return key_of(asdict(replace(manifest.model, factory=None)), limits, stages)


def carried_reference(bundle: Bundle) -> File | None:
    return next((it for it in bundle.manifest.files if it.name == REFERENCE), None)


def metadata_of(path: Path) -> dict[str, Any]:
    """Empty if it is no recorded reference."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError):
        return {}
    return metadata if MARK in metadata else {}


def read_heading(path: Path, bundle: Bundle) -> Heading:
    """Once the file is known to fit the bundle. Modules check no bounds, so they must get no other calls."""
    if not path.is_file():
        raise InputError(f"the reference {path} is not a file", hint=RECORD_HINT)
    try:
        heading = msgspec.json.decode(metadata_of(path).get(MARK, ""), type=Heading)
    except msgspec.DecodeError:
        raise InputError(f"{path} is not a recorded reference, or is cut short", hint=RECORD_HINT) from None
    if heading.version > VERSION:
        message = f"{path} is a reference of version {heading.version}, and this shardc reads up to {VERSION}"
        raise InputError(message, hint="upgrade shardc")
    if heading.interface != interface_of(bundle.manifest):
        raise InputError(
            f"{path} was recorded for another model, dtype, limits or stages than {bundle.folder} has",
            hint=RECORD_HINT,
        )
    return heading


def other_weights(recorded: str | None, own: str | None) -> str | None:
    """A warning, if the two identities differ. A hub's commit cannot be compared with a sample of files."""
    if not recorded or not own or recorded == own or recorded.partition(":")[0] != own.partition(":")[0]:
        return None
    return f"the reference is of the weights {recorded}, but the bundle has {own}"
