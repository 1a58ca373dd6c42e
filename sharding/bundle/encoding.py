"""The manifest as JSON: the same bytes for the same value, and one line for each tensor."""

import json
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from sharding.bundle.manifest import Device, Factory, Manifest, Model, Stage, Target, Weights
from sharding.bundle.repeats import fold

_SPREAD = (Manifest, Model, Weights, Stage, Device, Target, Factory)  # one member a line


def encode(manifest: Manifest) -> bytes:
    return (_block(fold(manifest), "") + "\n").encode()


@cache
def _defaults(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind)}


def _members(value: Any) -> dict[str, Any]:
    """A dataclass's fields, without those that have their default."""
    defaults = _defaults(value.__class__)
    return {name: member for name, member in vars(value).items() if member != defaults[name]}


_line = json.JSONEncoder(default=_members, separators=(",", ":")).encode


def _block(value: Any, indent: str) -> str:
    inner = indent + " "
    if isinstance(value, _SPREAD):
        lines = [
            # The order of a config's rules counts, so its keys are not sorted.
            f"{_line(name)}: {_line(member) if name == 'config' else _block(member, inner)}"
            for name, member in _members(value).items()
        ]
    elif value and isinstance(value, dict):
        lines = [f"{_line(key)}: {_block(value[key], inner)}" for key in sorted(value)]
    elif value and isinstance(value, tuple | list) and is_dataclass(value[0]):
        lines = [_block(item, inner) for item in value]
    else:
        return _line(value)
    opening, closing = "[]" if isinstance(value, tuple | list) else "{}"
    return f"{opening}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{closing}"
