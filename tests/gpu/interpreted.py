"""A card that computes: IREE's CUDA driver on the stand-in, whose launches go to an interpreter.

It lives in a process of its own, so that no other test finds a card. NVIDIA's PTX up to sm_90 runs as it is
shipped. For other cards a stub names each Triton kernel, which Triton's own interpreter then runs.
"""

import atexit
import ctypes
import functools
import itertools
import multiprocessing
import os
import pickle
import re
import subprocess
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import iree.runtime as iree
import numpy as np

from sharding.bundle import open_bundle
from sharding.compiler.kernels.tensor_cores.sources import Binary, Integer, Pointer
from sharding.frontends.fit import open_weights
from sharding.runtime.device.hal import DeviceBinding, Hardware
from sharding.runtime.engine.pipeline import load_pipeline
from tests.gpu.machines import SOURCES, Machine, libraries
from tests.support.bundles import scratch_folder

_held = ExitStack()  # in the card's process
_pipelines = []


@functools.cache
def interpreter():
    library, driver = scratch_folder() / "ptx.so", libraries("h100")[0]
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-o", library]
    subprocess.run([*command, SOURCES / "ptx/interpreter.cc", driver], check=True)
    return library


def computing_machine(cards=2):
    return Machine("h100", cards, STAND_IN_INTERPRETER=str(interpreter()))


class RemoteCard:
    def __init__(self):
        self.machine = computing_machine()
        self._pool = multiprocessing.get_context("spawn").Pool(1, _start, [self.machine.variables])
        atexit.register(self._pool.terminate)

    def call(self, function, *arguments):
        """In the card's process. After a fault there, the next call gets a new one."""
        try:
            return self._pool.apply_async(function, arguments).get(timeout=600)
        except Exception as error:
            self._pool.terminate()
            card.cache_clear()
            error.add_note("\n".join(self.machine.logged().broken_rules))
            raise

    @contextmanager
    def pipeline(self, bundle, theta, device_map, pools):
        """In place of `load_pipeline`."""

        def submit(*call):
            done = Future()
            done.set_result(self.call(_submit, *call))
            return done

        self.call(_load, bundle.folder, pools)
        yield SimpleNamespace(submit=submit)
        self.call(_unload)


@functools.cache
def card():
    return RemoteCard()


def _load(folder, pools):
    bundle = open_bundle(folder)
    _pipelines.append(_held.enter_context(load_pipeline(bundle, open_weights(bundle, None), {}, pools)))


def _submit(function, inputs):
    return _pipelines[-1].submit(function, inputs).result()


def _unload():
    _pipelines.clear()
    _held.close()


@functools.lru_cache(1)
def _loaded_module(binary, driver):
    hardware, instance = Hardware(DeviceBinding(driver.replace("task", "sync"), "")), iree.VmInstance()
    with hardware.current():
        module = iree.VmModule.copy_buffer(instance, binary)
        return (
            hardware,
            module,
            iree.VmContext(instance, [iree.create_hal_module(instance, hardware.device), module]),
        )


def run_module(binary, driver, dtypes, arrays):
    """Its function `main`, on any device of this process."""
    hardware, module, context = _loaded_module(binary, driver)
    with hardware.current():
        arguments, results = iree.VmVariantList(len(arrays)), iree.VmVariantList(1)
        for array in arrays:
            arguments.push_ref(hardware.upload(array))
        context.invoke(module.lookup_function("main"), arguments, results)
        views = [results.get_as_object(at, iree.HalBufferView) for at in range(len(dtypes))]
        return [hardware.peek(view, dtype).copy() for view, dtype in zip(views, dtypes, strict=True)]


class StubCompiler:
    """In place of `KernelCompiler`."""

    def binaries(self, sources):
        return [Binary(self._stub(source).encode(), 32, 0) for source in sources]

    def _stub(self, source):
        pointers = ", ".join([".param .u64 p"] * repr(source).count("Pointer("))
        return f".entry {source.name}({pointers}) {{}} // source {pickle.dumps(source).hex()}"


class _Launch(ctypes.Structure):
    _fields_ = (
        ("image", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared", ctypes.c_uint),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    )


@functools.cache
def _driver():
    driver = ctypes.CDLL(os.path.join(os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0], "libcuda.so.1"))
    driver.bytes_at.restype = ctypes.c_void_p
    return driver


def _start(variables):
    os.environ.update(variables, TRITON_INTERPRET="1")
    _driver().cuInit(0)
    _driver().cuCtxSetCurrent(ctypes.c_void_p(1))  # for the buffers that are freed after a call
    ctypes.c_void_p.in_dll(_driver(), "run_stub").value = ctypes.cast(_run_stub, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Launch))
def _run_stub(launch):
    try:
        _interpret_in_triton(launch.contents)
    except Exception as error:
        _driver().note(b"BROKEN %s", " ".join(repr(error).split())[:300].encode())
        return 1
    return 0


def _interpret_in_triton(launch):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from sharding.compiler.kernels.triton_source.__main__ import function_of

    source = pickle.loads(bytes.fromhex(re.search(r"source (\w+)", launch.image.decode())[1]))
    places = map(launch.arguments.__getitem__, itertools.count())

    def given(argument):
        match argument:
            case tuple():
                return tuple(map(given, argument))
            case Pointer(element):
                address = _driver().bytes_at(ctypes.c_void_p.from_address(next(places)))
                kind = tl.str_to_ty(f"*{element}", None)
                return tl.tensor(TensorHandle(np.array([address], np.uint64), kind), kind)
            case Integer():
                return ctypes.c_int32.from_address(next(places)).value
        return argument

    with np.errstate(all="ignore"):
        function_of(source)[tuple(launch.grid)](**{name: given(it) for name, it in source.arguments})
