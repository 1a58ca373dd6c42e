"""One device's module, loaded with its parameters and its state."""

from collections.abc import Mapping

import iree.runtime as iree
import numpy as np

from sharding.bundle import Bundle
from sharding.bundle.manifest import FUNCTIONS, Device, Stage
from sharding.errors import ShardcError
from sharding.ir.paging import Room
from sharding.runtime.device.collectives import Collectives, Exchange
from sharding.runtime.device.hal import Hardware, Seat, explained
from sharding.runtime.device.parameters import archive_index, checkpoint_index
from sharding.theta import Theta
from sharding.theta.layout import Array

Values = Mapping[str, Array]


class LoadedDevice:
    def __init__(
        self,
        bundle: Bundle,
        stage: Stage,
        device: Device,
        theta: Theta | None,
        seat: Seat,
        room: Room,
        exchange: Exchange,
    ) -> None:
        self._stage, self._id = stage, device.id
        with explained(f"cannot load device {device.id} (target `{stage.target.name}`) on {seat.driver}"):
            self._hardware = hardware = Hardware(seat)
            self._collectives = Collectives(hardware, exchange)
            if theta is None:
                index = archive_index(bundle, device, on_cpu=hardware.is_cpu)
            else:
                index = checkpoint_index(theta, device, on_cpu=hardware.is_cpu)
            instance = iree.VmInstance()
            module = iree.VmModule.copy_buffer(instance, bundle.checked(device.module).read_bytes())
            imports = [
                iree.create_hal_module(instance, hardware.device),
                iree.create_io_parameters_module(instance, index.create_provider("model")),
                self._collectives.module(),
            ]
            self._context = iree.VmContext(instance, [*imports, module])
            self._states = [
                hardware.zeros(
                    (getattr(room, str(cache.shape[0])), *map(int, cache.shape[1:])), np.dtype(cache.dtype)
                )
                for cache in device.caches
            ]
        self._functions = {
            name: module.lookup_function(name) for name in FUNCTIONS[bundle.manifest.model.kind]
        }
        # Set last, so freed last: a worker that let go of numpy's memory would need the interpreter's lock.
        self._parameters = index
        index.check_unchanged()
        for name, function in self._functions.items():
            if function is None:
                raise ShardcError(f"the module of device {device.id} has no function `{name}`")

    def call(self, function: str, values: Values, *, read: bool = True) -> dict[str, Array]:
        """The stage's results. All ranks have the same, so only one needs to `read` them."""
        stage, hardware = self._stage, self._hardware
        with explained(f"device {self._id} failed in `{function}`"):
            arguments = iree.VmVariantList(len(stage.arguments) + len(self._states))
            for view in (*(hardware.upload(values[spec.name]) for spec in stage.arguments), *self._states):
                arguments.push_ref(view)
            results = iree.VmVariantList(len(stage.results))
            try:
                self._context.invoke(self._functions[function], arguments, results)
            except Exception as error:
                raise self._collectives.failure or error from None
            return {
                spec.name: hardware.peek(
                    results.get_as_object(i, iree.HalBufferView), np.dtype(spec.dtype)
                ).copy()
                for i, spec in enumerate(stage.results if read else ())
            }
