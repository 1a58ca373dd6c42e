"""The modules of a plan's stages, from the cache where it has them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from sharding.bundle.manifest import Parameter, Piece
from sharding.compiler.builder import Builder
from sharding.compiler.cache import CompileCache, key_of
from sharding.compiler.directory import directory_of, with_directory
from sharding.compiler.driver import Compiler
from sharding.compiler.record import Slot, StageRecord
from sharding.compiler.target import Machine
from sharding.models.settings import read_settings
from sharding.plan.types import Stage
from sharding.prepare import Prepared
from sharding.theta import Lazy

if TYPE_CHECKING:
    from sharding.compiler.sources import Sources


@dataclass(frozen=True)
class BuiltRank:
    parameters: tuple[Parameter, ...]
    module: Future[bytes]
    mlir: bytes | None = None


@dataclass(frozen=True)
class BuiltStage:
    record: StageRecord
    ranks: tuple[BuiltRank, ...]


@dataclass(frozen=True)
class Options:
    jobs: int
    use_cache: bool = True
    keep_mlir: bool = False


def build_stages(
    prepared: Prepared, machines: Sequence[Machine], options: Options, report: Callable[[str], None]
) -> tuple[list[BuiltStage], int]:
    """Every stage with its modules finished, and how many of those had to be compiled."""
    stages, store = prepared.plan.stages, CompileCache(options.use_cache)

    @cache
    def sources() -> Sources:
        report("tracing the model")
        from sharding.compiler.sources import Sources

        return Sources(prepared)

    threads = sum(len(stage.devices) for stage in stages)  # they only wait; the compiler limits the jobs
    with ThreadPoolExecutor(threads) as pool, Compiler(options.jobs) as compiler:
        builder, built = Builder(compiler, pool, store), []
        for stage, machine in zip(stages, machines, strict=True):
            if machine.is_cpu and not prepared.trace and not stage.compiler_flags:
                machine = _unchecked_between_passes(machine)
            # A user's own module may depend on anything, so only its MLIR can be a key.
            key = None if prepared.trace or options.keep_mlir else _stage_key(prepared, stage, machine)
            found = _from_cache(store.get(key), stage, machine, builder) if key else None
            built.append(found or _build(sources(), stage, machine, builder, options.keep_mlir))
            if key and not found:
                store.put(key, built[-1].record.encode())
        pending = {rank.module for stage_built in built for rank in stage_built.ranks}
        if count := len(builder.compiled):
            report(f"compiling {count} module{'s' * (count > 1)}")
        for module in as_completed(pending):
            module.result()
    return built, count


def _unchecked_between_passes(machine: Machine) -> Machine:
    """Checking the IR after every pass takes almost half of a compilation, and changes no byte of its result.

    That is worth it for what no test has run: a user's own module, further flags, and GPUs.
    """
    return replace(machine, record=replace(machine.record, flags=(*machine.flags, "--verify=false")))


def _from_cache(stored: bytes | None, stage: Stage, machine: Machine, builder: Builder) -> BuiltStage | None:
    if stored is None:
        return None
    record, ranks = StageRecord.decode(stored), []
    for index, rank in enumerate(record.ranks):
        parameters = _parameters(rank.slots, stage, index)
        module = builder.cached(rank.source, directory_of(parameters), machine.flags)
        if module is None:
            return None
        ranks.append(BuiltRank(parameters, module))
    return BuiltStage(record, tuple(ranks))


def _build(sources: Sources, stage: Stage, machine: Machine, builder: Builder, keep_mlir: bool) -> BuiltStage:
    record, texts = sources.of(stage, machine)
    ranks = []
    for device, source in zip(stage.devices, texts, strict=True):
        parameters = _parameters(source.parameters, stage, device.rank)
        directory = directory_of(parameters)
        module = builder.build(source, directory, machine.flags, f"device {device.id}")
        ranks.append(
            BuiltRank(
                parameters, module, with_directory(source.text.encode(), directory) if keep_mlir else None
            )
        )
    return BuiltStage(record, tuple(ranks))


def _parameters(slots: Sequence[Slot], stage: Stage, rank: int) -> tuple[Parameter, ...]:
    """A parameter goes by its key in the checkpoint, so that IREE's own tools can load a whole one."""
    parameters = []
    uses: Counter[str] = Counter()

    def unique(name: str) -> str:
        uses[name] += 1
        return name if uses[name] == 1 else unique(f"{name}#{uses[name]}")

    for slot in slots:
        if slot.values is not None:
            parameters.append(Parameter(unique("table"), "int32", (len(slot.values),), values=slot.values))
            continue
        part = stage.weights[slot.weight].sharded.shards[rank].parts()[slot.role]
        pieces = tuple(Piece(piece.key, piece.ranges, piece.at) for piece in part.pieces())
        stacked = stage.weights[slot.weight].weight.stacked
        name = f"{slot.weight}.{slot.role}".removesuffix(".values") if stacked else pieces[0].key
        parameters.append(Parameter(unique(name), part.dtype.name, part.shape, pieces))
    return tuple(parameters)


def _stage_key(prepared: Prepared, stage: Stage, machine: Machine) -> str:
    weights = [
        (name, placed.weight.keys[0], repr(placed.sharded.placement), _form(placed.weight.tensor))
        for name, placed in stage.weights.items()
    ]
    return key_of(
        _code_digest(),
        repr(read_settings(prepared.theta.config)),
        prepared.plan.config.dtype,
        (stage.layers.start, stage.layers.stop, len(stage.devices)),
        weights,
        repr(stage.caches),
        (machine.flags, machine.lanes, machine.registers),
    )


def _form(tensor: Lazy) -> object:
    return repr(tensor.quantization), [(role, it.dtype.name, it.shape) for role, it in tensor.parts().items()]


@cache
def _code_digest() -> str:
    """All the code that a stage's MLIR depends on."""
    digest = hashlib.sha256(metadata.version("torch").encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
