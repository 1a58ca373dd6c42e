"""From the names of a model's weights, which an adapter uses, to the keys of its checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Literal

# Whether a name starts with these depends on the class that a model was loaded or saved as.
_WRAPPERS = ("base_model", "model", "language_model", "transformer", "auto_model", "_orig_mod", "module")
_LAST_NUMBER = re.compile(r".*\.(\d{1,9})\.")


@dataclass(frozen=True)
class Held:
    """How a model holds a stored tensor, where the key alone does not say."""

    name: str | None = None  # of its weight in the model, or of the stack of experts that it is one of
    stacked: bool = False
    inputs_first: bool = False  # it is stored [inputs, outputs]
    converted: Literal["transposed", "permuted"] | None = None  # by transformers, as that loads it


@dataclass(frozen=True)
class Target:
    """A stored tensor that is the whole of a named weight, or a part."""

    key: str
    held: Held
    expert: int | None = None
    half: int | None = None  # of the rows of a fused gate and up


class Targets:
    def __init__(self, keys: Iterable[str], held: Mapping[str, Held], family: str) -> None:
        self._wrappers = {*_WRAPPERS, family.replace("-", "_")}
        self._named: dict[str, list[Target]] = defaultdict(list)
        stacks: dict[str, list[Target]] = defaultdict(list)
        for key in keys:
            target = Target(key, own := held.get(key, Held()))
            self._named[key] = [target]
            if own.name and own.stacked and (number := _LAST_NUMBER.match(key)):
                stacks[own.name.removesuffix(".weight")].append(replace(target, expert=int(number[1])))
        # A name of the model's goes before a key that happens to be spelled the same.
        self._named |= {it.name: [Target(key, it)] for key, it in held.items() if it.name and not it.stacked}
        self._named |= stacks
        for gate in (name for name in stacks if name.endswith(".gate_proj")):
            halves = enumerate((gate, gate.removesuffix("gate_proj") + "up_proj"))
            fused = [replace(it, half=half) for half, name in halves for it in stacks.get(name, ())]
            self._named[gate.removesuffix("gate_proj") + "gate_up_proj"] = fused
        self._unwrapped: dict[str, list[str]] = defaultdict(list)
        for name in self._named:
            self._unwrapped[self._bare(name)].append(name)

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def find(self, name: str) -> list[Target]:
        """Empty if no weight has this name, or if it could mean several."""
        if name in self._named:
            return self._named[name]
        found = {tuple(self._named[it]) for it in self._unwrapped.get(self._bare(name), ())}
        return list(found.pop()) if len(found) == 1 else []

    def _bare(self, name: str) -> str:
        return ".".join(dropwhile(self._wrappers.__contains__, name.split(".")))
