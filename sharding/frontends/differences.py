"""The differences between a bundle and a checkpoint that several front ends look for."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_ABSENT = object()


def setting_differences(
    compiled: Mapping[str, Any], found: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name in sorted({*compiled, *found}):
        old, new = compiled.get(name, _ABSENT), found.get(name, _ABSENT)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from setting_differences(old, new, f"{prefix}{name}.")
        elif old != new and _shown(old) != _shown(new):  # NaN is unequal to itself
            yield f"the setting `{prefix}{name}` is {_shown(new)}, but was {_shown(old)}"


def _shown(setting: Any) -> str:
    return "absent" if setting is _ABSENT else json.dumps(setting, sort_keys=True)
