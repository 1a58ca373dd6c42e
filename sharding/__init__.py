"""Shard a safetensors checkpoint over devices without reading its weights."""

from typing import TYPE_CHECKING

from sharding.errors import CheckError, InputError, ShardcError

if TYPE_CHECKING:
    from sharding.runtime.model import load
    from sharding.theta import load_theta

__all__ = ["CheckError", "InputError", "ShardcError", "load", "load_theta"]


def __getattr__(name: str) -> object:
    # numpy loads with the theta, and `shardc --help` should not wait for it.
    if name == "load_theta":
        from sharding.theta import load_theta

        return load_theta
    if name == "load":
        from sharding.runtime.model import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
