"""One device's module, loaded with its parameters and its state."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import iree.runtime as iree
import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import Device, Stage
from sharding.errors import ShardcError
from sharding.ir.communicator import NATIVE_COLLECTIVE
from sharding.ir.functions import STEP, TRUNK
from sharding.ir.paging import POOLS, PoolSizes
from sharding.runtime.device import nccl
from sharding.runtime.device.collectives import Abandoned, Collectives, Exchange
from sharding.runtime.device.compatibility import check_sizes
from sharding.runtime.device.experts import ExpertRouter
from sharding.runtime.device.hal import DeviceBinding, Hardware, explained
from sharding.runtime.device.native_calls import NativeCalls, NativeConnection
from sharding.runtime.device.parameters import Parameters, tensors_of
from sharding.runtime.device.pinning import pinned
from sharding.runtime.device.shared_memory import Connection, share_memory
from sharding.runtime.device.steps import Steps
from sharding.runtime.device.upload import CardParameters, loading_failure, uploaded
from sharding.theta import Theta
from sharding.theta.layout import Array, DType

Values = Mapping[str, Array]
COPY = "copy"  # called like a function of the modules, it copies one page or slot of the state to another
ZEROS = -1  # as the source of such a copy


def copy_inputs(pool: str, source: int, target: int) -> Values:
    return {COPY: np.array([POOLS.index(pool), source, target], np.int64)}


class LoadedDevice:
    """One rank of a stage, ready to be called."""

    def __init__(
        self,
        bundle: Bundle,
        stage: Stage,
        device: Device,
        theta: Theta | None,
        binding: DeviceBinding,
        pools: PoolSizes,
        exchange: Exchange,
        on_card: CardParameters | None = None,
        router: ExpertRouter | None = None,
    ) -> None:
        """It reads its parameters from `theta` or from its archive, unless they are `on_card` already."""
        self._stage, self._id, self._exchange = stage, device.id, exchange
        self._shared: Connection | None = None
        # By function, the results of the last stage that has it, which any later stage hands on.
        self._handed_on = {
            name: [spec.name for spec in signature.results]
            for name in bundle.manifest.model.functions
            for other in bundle.manifest.stages
            if (signature := other.signature(name))
        }
        self._pools = [cache.shape[0] for cache in device.caches]
        self._has_own_core = binding.share.threads > 0
        failing = loading_failure(stage, device, binding)
        with explained(failing):
            self._hardware = hardware = Hardware(binding)
        with ExitStack() as loading:
            if not on_card:
                on_card = loading.enter_context(uploaded(bundle, theta, {device.id: binding})).get(device.id)
            loading.enter_context(hardware.working(failing))
            shapes = [(getattr(pools, str(it.shape[0])), *map(int, it.shape[1:])) for it in device.caches]
            check_sizes(device, stage.target, shapes)
            self._collectives = Collectives(hardware, exchange, router)
            instance, index = iree.VmInstance(), None
            if on_card:
                parameters = on_card.module()
            else:
                with pinned(binding.share.near_cpus, ()):
                    index = Parameters(tensors_of(bundle, device, theta))
                parameters = index.module(instance)
            module = iree.VmModule.copy_buffer(instance, bundle.checked(device.module).read_bytes())
            imports = [
                iree.create_hal_module(instance, hardware.device),
                parameters,
                self._collectives.module(),
            ]
            functions = {name: module.lookup_function(name) for name in module.function_names}
            context = iree.VmContext(instance, [*imports, module])
            self._invoke = partial(_invoke, context, functions, self._collectives)
            self._states = [
                hardware.zeros(shape, np.dtype(cache.dtype))
                for shape, cache in zip(shapes, device.caches, strict=True)
            ]
        self._steps, self._makes_calls = None, NATIVE_COLLECTIVE in functions
        if "step_begin" in functions:
            self._steps = Steps(hardware, self._invoke, self._states)
        # Set last, so freed last: a worker that let go of numpy's memory would need the interpreter's lock.
        self._parameters = index
        for name in (*bundle.manifest.model.functions, *(stage.functions or ())):
            if stage.signature(name) and name not in functions:
                raise ShardcError(f"the module of device {device.id} has no function `{name}`")

    def __del__(self) -> None:
        if not hasattr(self, "_hardware"):
            return
        self._hardware.keep_if_lost(vars(self).copy())
        if not sys.is_finalizing():
            with self._hardware.current():
                for name in list(vars(self)):
                    delattr(self, name)

    def connect(self, *, on_threads: bool = False, calls: NativeCalls | None = None) -> bool:
        """Whether the collectives now stay in the modules. All of a stage's ranks call this at once."""
        ids = [device.id for device in self._stage.devices]
        if not self._stage.imports or len(ids) == 1:
            return False
        if self._hardware.is_cpu and self._steps:
            if calls and self._makes_calls:
                self._shared = NativeConnection(calls, ids.index(self._id), len(ids))
            else:
                self._shared = share_memory(self._exchange, ids.index(self._id), len(ids), self._has_own_core)
            if self._shared:
                self._invoke("step_meet", *self._shared.address, len(ids))
            return self._shared is not None
        with self._hardware.current():
            invoke = self._invoke if self._steps else None
            is_connected = nccl.connect(self._hardware, invoke, self._exchange, ids.index(self._id))
        if is_connected and on_threads and self._steps:
            # No card starts until all have recorded the step. Else one would wait for ever for a rank that
            # failed, or that is allocating, which within one process may in turn wait for every card.
            self._steps.before_submitting = partial(self._exchange, np.empty(0), np.stack)
        return is_connected

    def abandon(self) -> None:
        """Release the ranks that wait for this one inside their modules, now or later."""
        if self._shared:
            self._shared.abort()

    @property
    def hardware(self) -> Hardware:
        return self._hardware

    def disconnect(self) -> None:
        """All ranks call this at once too, as NCCL waits for the others."""
        if self._steps:
            with self._hardware.current():
                self._invoke("step_disconnect")

    def call(self, function: str, values: Values, *, read: bool = True) -> dict[str, Array]:
        """The stage's results. All ranks have the same, so only one needs to `read` them."""
        if function == COPY:
            pool, source, target = values[COPY].tolist()
            states = [it for it, own in zip(self._states, self._pools, strict=True) if own == POOLS[pool]]
            with self._hardware.working(f"device {self._id} failed to copy its state"):
                self._hardware.copy_within(states, None if source == ZEROS else source, target)
            return {COPY: values[COPY]}
        if function == TRUNK and not self._stage.signature(TRUNK):  # it differs only on the last stage
            function = STEP
        if (signature := self._stage.signature(function)) is None:
            return {name: values[name] for name in self._handed_on[function] if name in values}
        hardware, specs = self._hardware, signature.results if read else ()
        arrays, dtypes = [values[it.name] for it in signature.arguments], [np.dtype(it.dtype) for it in specs]
        with hardware.working(f"device {self._id} failed in `{function}`"):
            if self._steps:
                results = self._steps.call(function, arrays, dtypes)
            else:
                results = self._call_plainly(function, arrays, dtypes)
        if self._shared and self._shared.is_aborted:
            raise Abandoned
        return {spec.name: result for spec, result in zip(specs, results, strict=True)}

    def _call_plainly(self, function: str, arrays: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
        views = self._invoke(function, *map(self._hardware.upload, arrays), *self._states)
        results = (views.get_as_object(at, iree.HalBufferView) for at in range(len(dtypes)))
        return [self._hardware.peek(view, dtype).copy() for view, dtype in zip(results, dtypes, strict=True)]


def _invoke(
    context: Any, functions: Mapping[str, Any], collectives: Collectives, name: str, *given: Any
) -> Any:
    arguments, results = iree.VmVariantList(len(given)), iree.VmVariantList(1)
    for argument in given:
        (arguments.push_int if isinstance(argument, int) else arguments.push_ref)(argument)
    try:
        context.invoke(functions[name], arguments, results)
    except Exception as error:
        raise collectives.failure or error from None
    return results
