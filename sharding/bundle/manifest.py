"""What a host needs to know to load and drive a bundle's modules."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Literal

from sharding.ir.encoder import Encoder
from sharding.ir.estimate import Estimate
from sharding.ir.functions import ENCODE, FORWARD, HEAD, PADDED, TRUNK, slice_name
from sharding.theta.adapter_targets import Held
from sharding.theta.quantizing import QuantizeRecipe

VERSION = 3
MANIFEST = "manifest.json"

Dimension = int | str  # a number, a name bounded under `limits`, or an expression of such names


@dataclass(frozen=True)
class TensorSpec:
    """A named argument, result or cache."""

    name: str
    dtype: str
    shape: tuple[Dimension, ...]


@dataclass(frozen=True)
class InputSpec(TensorSpec):
    """An input that the host gives."""

    below: int | None = None  # the values index a table of this many rows
    default: int | None = None  # what fills the input if the user gives none


@dataclass(frozen=True)
class Signature:
    """What a function takes before the device's caches, and what it gives."""

    arguments: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Piece:
    """Index ranges of a stored tensor, and the index of the parameter at which they land."""

    key: str
    ranges: tuple[tuple[int, int], ...]
    at: tuple[int, ...]
    experts: tuple[int, int] | None = None  # one piece for each number that `{expert}` in the key stands for


@dataclass(frozen=True)
class Parameter:
    """A row-major tensor in scope `model`: pieces of the checkpoint, or a small table of integers."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    values: tuple[int, ...] | None = None


@dataclass(frozen=True)
class RepeatedParameter(Parameter):
    layers: tuple[int, ...] = ()  # what `{layer}` in its name and keys stands for


@dataclass(frozen=True)
class File:
    """A file of the bundle."""

    name: str
    sha256: str


@dataclass(frozen=True)
class Device:
    """One rank's module, with its parameters and caches."""

    id: int
    module: File
    parameters: tuple[Parameter, ...]
    caches: tuple[TensorSpec, ...]  # passed after the stage's arguments, and updated in place
    archive: File | None = None  # after `pack`, the parameters
    repeated: tuple[RepeatedParameter, ...] = ()  # only in the file: reading adds them to `parameters`


@dataclass(frozen=True)
class Target:
    """What a stage's modules were compiled for."""

    name: str  # as the config spells it, normalised
    driver: str  # IREE's: local-task, cuda, hip, vulkan or metal
    architecture: str  # what the code was really built for; for a CPU, the machine: x86_64 or aarch64
    features: tuple[str, ...]  # the CPU features that the code needs
    flags: tuple[str, ...]  # given to iree-compile


@dataclass(frozen=True)
class Route:
    """One use of routed experts. Its rows start with its number, and then the experts that a token chose."""

    function: str  # of the expert devices
    choices: int
    edges: tuple[int, ...]  # each device has the experts from one of these up to the next


@dataclass(frozen=True)
class Stage:
    """A run of layers, and the devices that share it."""

    layers: tuple[int, int]  # the first and the last
    target: Target
    arguments: tuple[TensorSpec, ...]  # each a model input or a result of the stage before, by name
    results: tuple[TensorSpec, ...]  # the same on every rank
    imports: tuple[str, ...]  # the collectives that the host provides
    devices: tuple[Device, ...]  # by rank
    encode: Signature | None = None  # if it has a part in that; with no other, `results` is empty
    functions: dict[str, Signature] | None = None  # the others, by name; versions 1 and 2 have none
    experts: "Stage | None" = None  # the devices that hold its routed experts
    routes: tuple[Route, ...] = ()  # if these are such devices

    @property
    def groups(self) -> tuple["Stage", ...]:
        return (self, self.experts) if self.experts else (self,)

    def signature(self, function: str) -> Signature | None:
        """None if its modules do not have the function."""
        if function in (FORWARD, *PADDED) and not self.routes:
            return Signature(self.arguments, self.results) if self.results or not self.encode else None
        return self.encode if function == ENCODE else (self.functions or {}).get(function)


@dataclass(frozen=True)
class Factory:
    """Where a user's own module comes from."""

    source: str  # a Python file, relative to the bundle unless the config's was absolute, or a module's name
    function: str
    layers: str
    rename: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Model:
    """What was compiled, and how to call it."""

    family: str
    kind: Literal["decoder", "forward"]  # a decoder has `step`, `prefill` and `decode`
    dtype: str
    settings: dict[str, Any]  # from config.json, as compiled in
    inputs: tuple[InputSpec, ...]
    outputs: tuple[TensorSpec, ...]
    page_size: int | None = None
    refill_at: int | None = None  # a row that grows past this length is prefilled again
    factory: Factory | None = None
    minimums: dict[str, int] | None = None  # of the named sizes that cannot be 1
    window: int | None = None  # the most tokens that a cache of `window_pages` must keep of a row
    encoder: Encoder | None = None
    encoder_inputs: tuple[InputSpec, ...] = ()
    front_end: str | None = None  # version 1 does not say; reading fills it in
    programs: dict[str, tuple[InputSpec, ...]] | None = None  # the inputs of each of the stages' `functions`

    @property
    def functions(self) -> dict[str, tuple[InputSpec, ...]]:
        """The inputs of every function, by its name."""
        main = dict.fromkeys(PADDED if self.kind == "decoder" else [FORWARD], self.inputs)
        return ({ENCODE: self.encoder_inputs} if self.encoder else {}) | (self.programs or {}) | main

    @property
    def encode_slices(self) -> list[str]:
        """The functions to call in turn for `encode`."""
        known = self.functions
        return list(takewhile(known.__contains__, map(slice_name, count()))) or [ENCODE]


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    quantization: str | None = None  # the kind and block of the quantized weight that it is a part of
    recipe: QuantizeRecipe | None = None  # it gives the keys `KEY:values`, `KEY:scale` and `KEY:zero_point`
    held: Held | None = None


@dataclass(frozen=True)
class RepeatedTensor:
    key: str
    stored: Stored
    layers: tuple[int, ...]  # what `{layer}` in the key stands for
    experts: tuple[int, int] | None = None  # and the range of `{expert}`


@dataclass(frozen=True)
class Weights:
    """The checkpoint that the modules were compiled for."""

    location: str | None  # hf://name@commit, or a path from the bundle unless the config's was absolute
    tensors: dict[str, Stored]  # by key
    ties: dict[str, str]  # a weight's name, to the key of another weight whose bytes it reads
    fingerprint: str | None = None  # after `pack`, tells one fine-tune's archives from another's
    config: str | None = None  # the text of config.json; version 1 lacks it
    side_files: dict[str, Any] | None = None  # the other JSON files that shaped the model, by name
    adapter: str | None = None  # as `location`
    untied: dict[str, str] | None = None  # of `tensors`, those that start as a copy of another key
    repeated: tuple[RepeatedTensor, ...] = ()  # only in the file: reading adds them to `tensors`


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json."""

    version: int
    shardc: str
    iree: str
    model: Model
    limits: dict[str, int]
    weights: Weights
    stages: tuple[Stage, ...]
    files: tuple[File, ...] = ()  # after `pack`, the tokenizer and its kin
    config: dict[str, Any] | None = None  # the resolved config; version 1 lacks it, and reading fills it in
    estimate: Estimate | None = None
    replicas: int = 1  # each copy's device ids go on after the highest of the one before

    @property
    def groups(self) -> tuple[Stage, ...]:
        """The stages, each followed by its expert devices."""
        return tuple(group for stage in self.stages for group in stage.groups)

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(device for group in self.groups for device in group.devices)

    @property
    def shares_head(self) -> bool:
        """Whether the last stage's `trunk` and then the first stage's `head` can stand for its `step`."""
        return bool(self.stages[-1].signature(TRUNK) and self.stages[0].signature(HEAD))

    @property
    def all_files(self) -> tuple[File, ...]:
        return (*self.files, *(file for it in self.devices for file in (it.module, it.archive) if file))
