"""A config as frozen values. Positions are kept so that later steps can point at a line."""

import os.path
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Literal

from sharding.errors import Position
from sharding.hardware import Hardware
from sharding.targets import Target

Size = int | str  # a number, or a product of numbers and the model's sizes: "kv_heads * head_dim"
Dimension = int | Literal["experts"]  # of the stored tensor, or the one that experts are stacked along

EXPERTS: Final = "experts"
DEFAULT_LIMITS = {"batch": 4, "context": 2048}
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}  # what activations and the cache can be
FLOAT8 = "float8_e4m3fn"
STATE_BYTES = DTYPE_BYTES | {FLOAT8: 1}


@dataclass(frozen=True)
class Rule:
    pattern: str
    split: Dimension | None  # None replicates
    unit: Size | tuple[int, ...] = 1  # a front end may give one for each part
    parts: int | tuple[Size, ...] = 1  # so many equal sections, or each section's size
    follow: str | None = None  # how the key of another weight of the same layer ends
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class FormatRule:
    pattern: str
    format: str | None  # None leaves the weight as it is stored
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Quantize:
    format: str | None  # of the weights that no rule matches
    group: int | None = None  # by default, each format's own
    rules: tuple[FormatRule, ...] = ()
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int | str, ...]  # a name is a dynamic size, bounded under `limits`
    dtype: str


@dataclass(frozen=True)
class Renaming:
    pattern: str
    name: str
    at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Factory:
    """A user's own module."""

    source: Path | str  # a Python file, or the name of an importable module
    function: str
    layers: str
    inputs: tuple[InputSpec, ...]
    at: Position | None = field(default=None, compare=False)
    layers_at: Position | None = field(default=None, compare=False)
    absolute: bool = False  # the config gives the file's absolute path
    rename: tuple[Renaming, ...] = ()
    minimums: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Parallel:
    pipeline: int = 1
    tensor: int = 1
    experts: bool = False
    context: bool = False
    pipeline_at: Position | None = field(default=None, compare=False)
    tensor_at: Position | None = field(default=None, compare=False)
    experts_at: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StageSpec:
    """A stage as the config asks for it, with what it inherits from the top level filled in."""

    layers: range
    devices: tuple[int, ...]
    target: Target
    memory: int | tuple[int, ...] | None = None  # of every rank, or of each
    experts: bool = False  # each rank holds whole experts
    compiler_flags: tuple[str, ...] = ()  # the top level's, then its own
    context: bool = False  # its cache is split by tokens wherever ranks would hold the same heads
    shares: tuple[int, ...] = ()  # of each rank, unless they are equal
    hardware: Hardware = field(default_factory=Hardware)  # only its own figures
    expert_devices: "StageSpec | None" = None  # they hold the routed experts of the same layers
    layers_at: Position | None = field(default=None, compare=False)
    devices_at: Position | None = field(default=None, compare=False)
    experts_at: Position | None = field(default=None, compare=False)
    memory_at: Position | None = field(default=None, compare=False)

    @property
    def budgets(self) -> tuple[int | None, ...]:
        """By rank."""
        return self.memory if isinstance(self.memory, tuple) else (self.memory,) * len(self.devices)

    @property
    def groups(self) -> tuple["StageSpec", ...]:
        """Its own devices, and those of its experts."""
        return (self, self.expert_devices) if self.expert_devices else (self,)


@dataclass(frozen=True)
class Config:
    path: Path
    weights: str  # as written: hf://, absolute, or relative to `path`'s folder
    dtype: str = "float32"
    limits: dict[str, int] = field(default_factory=dict)  # only those that the file gives
    rules: tuple[Rule, ...] = ()
    model: Factory | None = None
    implementation: str = "auto"  # or the name of a front end
    target: Target = field(default_factory=lambda: Target("cpu"))
    compiler_flags: tuple[str, ...] = ()
    parallel: Parallel = Parallel()  # applies when `stages` is empty
    stages: tuple[StageSpec, ...] = ()
    replicas: int = 1  # copies of the whole layout
    prompt_tokens: int | None = None  # of the prompts that the estimates take
    memory: int | None = None
    fills_memory: bool = False  # `limits.tokens` is `fill`
    drafts: bool = False  # with the checkpoint's multi-token prediction layer
    draft_at: Position | None = field(default=None, compare=False)
    quantize: Quantize | None = None
    adapter: str | None = None  # as written, like `weights`
    adapter_at: Position | None = field(default=None, compare=False)
    # What `weights` and `adapter` were found to be, once they have been opened.
    identities: dict[str, str] = field(default_factory=dict, compare=False)
    takes_images: bool = False
    inputs_at: Position | None = field(default=None, compare=False)
    cache_dtype: str | None = None  # by default, `dtype`
    hardware: Hardware = field(default_factory=Hardware)
    files: tuple[Path, ...] = field(default=(), compare=False)  # with those that it extends
    flags_at: dict[str, Position] = field(default_factory=dict, compare=False)
    weights_at: Position | None = field(default=None, compare=False)
    memory_at: Position | None = field(default=None, compare=False)
    limits_at: dict[str, Position] = field(default_factory=dict, compare=False)

    @property
    def weights_location(self) -> str:
        """`weights` as `load_theta` takes it, from any working directory."""
        return self._located(self.weights)

    @property
    def adapter_location(self) -> str | None:
        return self.adapter and self._located(self.adapter)

    def _located(self, written: str) -> str:
        return written if "://" in written else str(self.path.parent / os.path.expanduser(written))
