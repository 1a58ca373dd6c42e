"""How a model uses each of its matrices. That decides whether and how one is quantized."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Use:
    kind: Literal["matmul", "router", "table"]  # a table's rows are looked up
    inputs_first: bool = False  # it is stored [inputs, outputs]
    gain: str | None = None  # the name of the norm's weight that scales its inputs
    gain_offset: float = 0  # what the norm adds to that


def common(uses: set[Use]) -> Use:
    """What holds of all uses of one weight, such as an embedding that is also the head."""
    first = min(uses, key=lambda it: (it.kind == "matmul", repr(it)))
    return first if len(uses) == 1 else Use(first.kind, first.inputs_first)
