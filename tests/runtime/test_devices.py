"""Loading and calling modules: collectives, parameters, drivers and faults."""

import ctypes
import json
import struct
import threading
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import sharding
from sharding.errors import InputError, ShardcError
from sharding.export.pack import pack
from sharding.frontends.fit import open_weights
from sharding.ir.paging import PoolSizes
from sharding.runtime.device import loaded, upload
from sharding.runtime.device.assignment import bind_device, parse_device_map
from sharding.runtime.device.cores import Core, Topology
from sharding.runtime.device.hal import DeviceBinding, Hardware, count_devices, explained
from sharding.runtime.device.parameters import Parameters
from sharding.runtime.device.threaded_stage import load_stage
from sharding.runtime.engine.pipeline import load_pipeline
from sharding.runtime.inputs.forward import check_inputs
from sharding.theta import Dense
from tests.runtime import handmade
from tests.runtime.handmade import expected, inputs, weights, write_bundle


def has_devices(driver):
    try:
        return count_devices(driver) > 0
    except (RuntimeError, ShardcError):
        return False


def run_on(bundle, *choices):
    def launch(pools):
        theta = open_weights(bundle, None)
        return load_pipeline(bundle, theta, parse_device_map(choices, bundle.manifest), pools)

    with launch(PoolSizes()) as pipeline:
        return pipeline.submit("forward", check_inputs(bundle.manifest, inputs())).result()["output"]


def with_target(bundle, **changes):
    stages = tuple(replace(it, target=replace(it.target, **changes)) for it in bundle.manifest.stages)
    return replace(bundle, manifest=replace(bundle.manifest, stages=stages))


@pytest.mark.parametrize("driver", ["local-task", "local-sync"])
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_sum_and_gather_in_their_order(tmp_path, ranks, driver):
    bundle = write_bundle(tmp_path, ranks=ranks, ids=range(2 * ranks)[::-1])
    np.testing.assert_array_equal(run_on(bundle, driver), expected(weights(ranks), inputs()))


def test_vulkan_whose_buffers_cannot_be_mapped_runs_or_is_said_to_be_absent(tmp_path):
    bundle = write_bundle(tmp_path, driver="vulkan")
    if not has_devices("vulkan"):
        with pytest.raises(ShardcError, match="this machine has no vulkan device"):
            run_on(bundle)
        return
    pack(bundle, tmp_path / "packed")
    for output in (
        run_on(bundle, "1=vulkan://0"),
        sharding.load(tmp_path / "packed").forward(**inputs())["output"],
    ):
        np.testing.assert_allclose(output, expected(weights(2), inputs()), rtol=1e-6, atol=1e-6)
    with pytest.raises(InputError, match="vulkan://99, but the last is"):
        run_on(bundle, "vulkan://99")


@pytest.mark.parametrize(
    "driver", ["local-task", "local-sync", *filter(has_devices, ["vulkan", "cuda", "hip"])]
)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64, np.bool_])
def test_arrays_come_back_from_a_device_as_they_went(driver, dtype):
    hardware, dtype = Hardware(DeviceBinding(driver, "")), np.dtype(dtype)
    strided = np.arange(-20, 22).reshape(6, 7).astype(dtype).T[:, ::2]
    for array in (strided, np.array(strided[0, 0])):
        np.testing.assert_array_equal(hardware.peek(hardware.upload(array), dtype), array, strict=True)
    np.testing.assert_array_equal(
        hardware.peek(hardware.zeros((3, 16), dtype), dtype), np.zeros((3, 16), dtype)
    )


def test_vulkans_limit_on_one_buffer_is_explained():
    hardware = Hardware(DeviceBinding("vulkan", ""))
    with pytest.raises(ShardcError, match=r"^x: it needs 64\.0 GiB in one piece, but"), explained("x"):
        hardware.on_device(2**36)


@pytest.mark.parametrize("data_start", [256, 264, 259])
def test_every_rank_gets_its_own_slice_whether_or_not_the_file_is_aligned(tmp_path, data_start):
    """IREE ignores a parameter's offset where the data is aligned to 64 bytes, as each row is at 256."""
    bundle, stored = write_bundle(tmp_path), weights(2)
    header = {
        key: {"dtype": "F32", "shape": array.shape, "data_offsets": [i * 128, (i + 1) * 128]}
        for i, (key, array) in enumerate(stored.items())
    }
    head = struct.pack("<Q", data_start - 8) + json.dumps(header).encode().ljust(data_start - 8)
    (tmp_path / "model.safetensors").write_bytes(head + b"".join(it.tobytes() for it in stored.values()))
    np.testing.assert_array_equal(run_on(bundle), expected(stored, inputs()))


@pytest.mark.parametrize("piece", [20, 2**20])
def test_a_card_gets_its_parameters_piece_by_piece(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(upload, "PIECE_BYTES", piece)
    bundle = write_bundle(tmp_path, driver="vulkan")
    np.testing.assert_array_equal(run_on(bundle), expected(weights(2), inputs()))


def test_cards_load_side_by_side_and_read_while_they_copy(tmp_path, monkeypatch):
    """No copy ends before two readers of each of the four devices have come as far."""
    monkeypatch.setattr(upload, "PIECE_BYTES", 20)
    monkeypatch.setattr(upload, "READERS", 2)
    all_there, copy = threading.Barrier(2 * 4, timeout=30), Hardware.copy
    has_met = threading.Event()

    def copy_together(*arguments):
        if not has_met.is_set():
            all_there.wait()
            has_met.set()
        copy(*arguments)

    monkeypatch.setattr(Hardware, "copy", copy_together)
    run_on(write_bundle(tmp_path, driver="vulkan"))
    assert has_met.is_set()


def test_a_cpu_computes_on_the_one_copy_that_the_loader_made(tmp_path, monkeypatch):
    bundle, indexes = write_bundle(tmp_path), []

    def recorded(tensors):
        indexes.append(Parameters(tensors))
        return indexes[-1]

    monkeypatch.setattr(loaded, "Parameters", recorded)
    with load_pipeline(bundle, open_weights(bundle, None), {}, PoolSizes()) as pipeline:
        assert pipeline.submit("forward", inputs()).result()["output"].any()
        for index in indexes:
            entry = index._index[0]
            ctypes.memset(np.asarray(entry.file_view).ctypes.data, 0, entry.length)
        assert not pipeline.submit("forward", inputs()).result()["output"].any()


@pytest.mark.parametrize("id", [0, 1, 5])
def test_a_rank_that_fails_is_named_and_the_others_do_not_wait_for_it(tmp_path, id):
    bundle = write_bundle(tmp_path, ranks=3, modules={id: handmade.compiled(id // 3, batch="1")})
    with pytest.raises(ShardcError, match=f"^device {id} failed in `forward`: input0 shape") as caught:
        run_on(bundle)
    assert caught.value.status == 3


def test_a_module_for_another_driver_or_of_no_format_gives_one_line(tmp_path):
    for name, module in {"vulkan": handmade.compiled(0, "vulkan"), "junk": b"junk" * 100}.items():
        with pytest.raises(ShardcError, match=r"^cannot load device 1 .{20,400}$"):
            run_on(write_bundle(tmp_path / name, modules={1: module}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": ("avx2", "sve2")}, r"needs (avx2|sve2), which this CPU lacks"),
        ({"architecture": "riscv64"}, "is compiled for riscv64, but this machine is"),
        ({"driver": "no-such-gpu", "name": "gpu:9"}, "`gpu:9`, but this machine has no no-such-gpu device"),
    ],
)
def test_hardware_that_this_machine_lacks_is_named(tmp_path, changes, message):
    with pytest.raises(ShardcError, match=message):
        run_on(with_target(write_bundle(tmp_path), **changes))


def test_a_bundle_of_another_iree_release_is_refused(tmp_path):
    bundle = write_bundle(tmp_path)
    with pytest.raises(InputError, match=r"compiled by IREE 3\.1\.0"):
        run_on(replace(bundle, manifest=replace(bundle.manifest, iree="3.1.0")))


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["zero=cuda"], "is not ID=URI"),
        (["4=local-sync"], "the bundle has no such device"),
        (["0=cuda://0"], "device 0 is compiled for"),
        (["0=local-sync", "0=local-task"], "maps device 0 to both"),
    ],
)
def test_a_wrong_device_map_is_refused(tmp_path, choices, message):
    with pytest.raises(InputError, match=message):
        parse_device_map(choices, write_bundle(tmp_path).manifest)


def test_ranks_divide_the_cores_and_stages_share_them(tmp_path, monkeypatch):
    topology = Topology(tuple(Core(0, (cpu,)) for cpu in range(9)))
    monkeypatch.setattr("sharding.runtime.device.assignment.own_topology", lambda: topology)
    manifest = write_bundle(tmp_path).manifest
    shares = [bind_device(manifest, id, {}).share for id in range(4)]
    assert [(it.threads, min(it.cpus)) for it in shares] == [(4, 0), (4, 4), (4, 0), (4, 4)]
    assert bind_device(manifest, 1, {}, here=[1, 2]).share.threads == 9


def test_gpus_are_dealt_out_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("sharding.runtime.device.assignment.count_devices", lambda driver: 3)
    manifest = with_target(write_bundle(tmp_path), driver="cuda").manifest
    assert [bind_device(manifest, id, {1: "cuda://2"}).path for id in range(4)] == ["0", "2", "2", "0"]
    assert [bind_device(manifest, id, {}, here=[2, 3]).path for id in (2, 3)] == ["0", "1"]


def test_a_stages_weights_are_freed_when_it_is_left(tmp_path, monkeypatch):
    bundle, filled, read_into = write_bundle(tmp_path), [], Dense.read_into

    def watched(tensor, destination):
        filled.append(weakref.ref(destination.base))
        read_into(tensor, destination)

    monkeypatch.setattr(Dense, "read_into", watched)
    with load_stage(bundle, 0, open_weights(bundle, None), {}, PoolSizes()) as stage:
        stage.call("forward", inputs())
        assert [memory() is None for memory in filled] == [False, False]
    assert [memory() is None for memory in filled] == [True, True]
