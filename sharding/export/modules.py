"""The modules of a plan's stages, from the cache where it has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from sharding.bundle.manifest import Parameter
from sharding.cache import CompileCache, code_digest
from sharding.compiler.iree.driver import Compiler
from sharding.compiler.iree.flags import Machine
from sharding.compiler.iree.module_builder import ModuleBuilder
from sharding.compiler.lower.parameter_names import names_literal, with_names
from sharding.compiler.record import StageRecord
from sharding.export.parameters import StageParameters
from sharding.export.prepare import Prepared
from sharding.files import key_of
from sharding.plan.shared_head import table_of_shared_head
from sharding.plan.types import Stage
from sharding.targets import LARGEST_TENSOR, check_tensor_size
from sharding.theta import Lazy

if TYPE_CHECKING:
    from sharding.compiler.stage_mlir import StageMlir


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
    """Each of the plan's `groups` with its modules finished, and how many of those had to be compiled."""
    stages, store = prepared.plan.groups, CompileCache(options.use_cache)
    for stage, machine in zip(stages, machines, strict=True):
        _check_sizes(stage, machine.record.driver)

    @cache
    def sources() -> StageMlir:
        report("tracing the model")
        from sharding.compiler.stage_mlir import StageMlir

        return StageMlir(prepared.front_end.graph, prepared.plan, store, options.jobs)

    threads = sum(len(stage.devices) for stage in stages)  # they only wait; the compiler limits the jobs
    with ThreadPoolExecutor(threads) as pool, Compiler(options.jobs) as compiler:
        builder, built = ModuleBuilder(compiler, pool, store), []
        for stage, machine in zip(stages, machines, strict=True):
            if machine.is_cpu and prepared.front_end.is_proven and not stage.compiler_flags:
                machine = _unchecked_between_passes(machine)
            # Without an identity, only the MLIR itself can be a key.
            keyed = prepared.plan.outline.identity and not options.keep_mlir
            key = _stage_key(prepared, stage, machine) if keyed else None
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


def _check_sizes(stage: Stage, driver: str) -> None:
    for name, placed in stage.weights.items() if driver in LARGEST_TENSOR else ():
        size = max(part.nbytes for shard in placed.sharded.shards for part in shard.parts().values())
        check_tensor_size(driver, f"a shard of `{name}`", size, "split it over more devices")


def _unchecked_between_passes(machine: Machine) -> Machine:
    """Checking the IR after every pass takes almost half of a compilation, and changes no byte of its result.

    That is worth it for what no test has run: other people's models, further flags, and GPUs.
    """
    return replace(machine, record=replace(machine.record, flags=(*machine.flags, "--verify=false")))


def _from_cache(
    stored: bytes | None, stage: Stage, machine: Machine, builder: ModuleBuilder
) -> BuiltStage | None:
    if stored is None:
        return None
    record, ranks, listed = StageRecord.decode(stored), [], StageParameters(stage)
    for index, rank in enumerate(record.ranks):
        parameters = listed.of(rank.slots, index)
        module = builder.cached(rank.source, names_literal(parameters), machine.flags)
        if module is None:
            return None
        ranks.append(BuiltRank(parameters, module))
    return BuiltStage(record, tuple(ranks))


def _build(
    sources: StageMlir, stage: Stage, machine: Machine, builder: ModuleBuilder, keep_mlir: bool
) -> BuiltStage:
    record, texts = sources.of(stage, machine)
    ranks, listed = [], StageParameters(stage)
    for device, source in zip(stage.devices, texts, strict=True):
        parameters = listed.of(source.parameters, device.rank)
        listing = names_literal(parameters)
        module = builder.build(source, listing, machine.flags, machine.record.driver, f"device {device.id}")
        ranks.append(
            BuiltRank(parameters, module, with_names(source.text.encode(), listing) if keep_mlir else None)
        )
    return BuiltStage(record, tuple(ranks))


def _stage_key(prepared: Prepared, stage: Stage, machine: Machine) -> str:
    weights = [
        (name, placed.weight.keys[0], repr(placed.sharded.placement), _form(placed.weight.tensor))
        for name, placed in stage.weights.items()
    ]
    return key_of(
        code_digest("torch"),
        prepared.plan.outline.identity,
        prepared.plan.config.dtype,
        (stage.layers.start, stage.layers.stop, len(stage.devices), stage.holds_experts),
        weights,
        stage.index in (0, len(prepared.plan.stages) - 1) and table_of_shared_head(prepared.plan),
        repr(stage.states),
        (machine.flags, machine.lanes, machine.registers, machine.triton),
    )


def _form(tensor: Lazy) -> object:
    return repr(tensor.quantization), [(role, it.dtype.name, it.shape) for role, it in tensor.parts().items()]
