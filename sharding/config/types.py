"""A config as frozen values. Positions are kept so that later steps can point at a line."""

from dataclasses import dataclass, field
from pathlib import Path

from sharding.config.targets import Target
from sharding.errors import Position

Size = int | str  # a number, or a product of numbers and the model's sizes: "kv_heads * head_dim"


@dataclass(frozen=True)
class Rule:
    pattern: str
    split: int | None  # None replicates
    unit: Size = 1
    parts: int | tuple[Size, ...] = 1  # so many equal sections, or each section's size
    follow: str | None = None  # how the key of another weight of the same layer ends
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int | str, ...]  # a name is a dynamic size, bounded under `limits`
    dtype: str


@dataclass(frozen=True)
class Factory:
    """A user's own module."""

    source: Path | str  # a Python file, or the name of an importable module
    function: str
    layers: str
    inputs: tuple[InputSpec, ...]
    at: Position | None = field(default=None, compare=False)
    layers_at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Config:
    path: Path
    weights: str  # as written: hf://, absolute, or relative to `path`'s folder
    dtype: str
    limits: dict[str, int]  # only those that the file gives
    rules: tuple[Rule, ...]
    model: Factory | None
    target: Target
    compiler_flags: tuple[str, ...]
