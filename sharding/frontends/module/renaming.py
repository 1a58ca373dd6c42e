"""`model.rename`: from a checkpoint's keys to the names in a user's module."""

import re
from collections.abc import Iterable

from sharding.config.types import Renaming
from sharding.errors import InputError, did_you_mean
from sharding.plan.matching import generalise


def renamed(key: str, renaming: Renaming) -> str | None:
    """Each `*` of the new name takes what the same `*` of the pattern matched."""
    found = re.fullmatch("(.*)".join(map(re.escape, renaming.pattern.split("*"))), key, re.DOTALL)
    if found is None:
        return None
    first, *others = renaming.name.split("*")
    return first + "".join(text + after for text, after in zip(found.groups(), others, strict=False))


def keys_by_name(keys: Iterable[str], renamings: Iterable[Renaming], strict: bool = False) -> dict[str, str]:
    """The renamings apply in turn. If `strict`, each has to match something."""
    current = {key: key for key in keys}
    for renaming in renamings:
        changed = {key: new for key, name in current.items() if (new := renamed(name, renaming)) is not None}
        if strict and not changed:
            near = did_you_mean(renaming.pattern, {f"{it.partition('.')[0]}.*" for it in current.values()})
            example = generalise(next(iter(current.values()), ""))
            raise InputError(
                f"`{renaming.pattern}` under `rename` matches no key",
                at=renaming.at,
                hint=near or f"a pattern matches a whole key of the checkpoint, such as `{example}`",
            )
        current |= changed
    by_name: dict[str, str] = {}
    for key, name in current.items():
        if by_name.setdefault(name, key) != key:
            message = f"`rename` gives both `{by_name[name]}` and `{key}` the name `{name}`"
            raise InputError(message, hint="narrow the pattern")
    return by_name
