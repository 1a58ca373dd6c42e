"""What a checkpoint holds, from its headers."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding.config import Config
from sharding.errors import InputError
from sharding.frontends import choose_front_end
from sharding.ir.outline import Outline
from sharding.plan.matching import generalise
from sharding.plan.report.weight_groups import spell_type
from sharding.theta import Lazy, Theta


@dataclass(frozen=True)
class Inventory:
    theta: Theta
    outline: Outline | None
    refusal: InputError | None  # why there is no outline; the user's own module still may

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.theta.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.theta.values())

    @property
    def unused(self) -> tuple[str, ...]:
        return self.outline.unused if self.outline else ()

    def groups(self) -> list[tuple[str, list[Lazy]]]:
        """Tensors that differ only in the numbers in their keys, each group under a glob for it."""
        groups: dict[tuple[str, Hashable], list[Lazy]] = defaultdict(list)
        unused = set(self.unused)
        for key in sorted(self.theta, key=_natural_order):
            tensor = self.theta[key]
            groups[generalise(key), (tensor.shape, spell_type(tensor), key in unused)].append(tensor)
        return [(_glob_of(group), group) for group in groups.values()]

    def document(self) -> dict[str, Any]:
        return {
            "family": self.outline.family if self.outline else None,
            "layers": self.outline.layers if self.outline else None,
            "sizes": dict(self.outline.sizes) if self.outline else {},
            "parameters": self.parameters,
            "weight_bytes": self.nbytes,
            "tensors": [
                {
                    "name": key,
                    "dtype": spell_type(tensor),
                    "shape": list(tensor.shape),
                    "bytes": tensor.nbytes,
                }
                for key, tensor in sorted(self.theta.items(), key=lambda item: _natural_order(item[0]))
            ],
            "unused": list(self.unused),
        }


def take_inventory(theta: Theta) -> Inventory:
    try:
        return Inventory(
            theta, choose_front_end(Config(Path(), theta.checkpoint.location), theta).outline, None
        )
    except InputError as refusal:
        return Inventory(theta, None, refusal)


def _glob_of(tensors: list[Lazy]) -> str:
    """Their key, with a `*` for each number in which they differ."""
    columns = zip(*(tensor.name.split(".") for tensor in tensors), strict=True)
    return ".".join(words[0] if len(set(words)) == 1 else "*" for words in columns)


def _natural_order(key: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), key)
