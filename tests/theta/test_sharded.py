import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from sharding import InputError, ShardcError, load_theta
from sharding.theta import storage
from sharding.theta.placement import Split
from tests.support.sparse import write_sparse_checkpoint, write_sparse_llama

VALUES = np.random.default_rng(0).integers(-100, 100, (1024, 768), np.int8)
SCALE = np.linspace(1, 2, 1024, dtype=np.float32)[:, None]
EXPECTED = {"dense": VALUES * SCALE, "q.weight": VALUES * SCALE}
INT8 = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"strategy": "channel"}}}}
PLACEMENTS = {
    "replicated": lambda weight: weight.replicate([0, 1]),
    "rows": lambda weight: weight.split(0, [0, 1]),
    "columns": lambda weight: weight.split(1, [0, 1]),
    "overlapping": lambda weight: weight.shard(Split(0, (((0, 600),), ((0, 8), (500, 1024)))), [0, 1]),
}
each_kind = pytest.mark.parametrize("key", EXPECTED)
each_placement = pytest.mark.parametrize("placed", PLACEMENTS.values(), ids=PLACEMENTS)


@pytest.fixture
def folder(save):
    arrays = {"dense": EXPECTED["dense"], "q.weight": VALUES, "q.weight_scale": SCALE}
    return save(arrays, {"quantization_config": INT8})


@pytest.fixture
def copied(monkeypatch):
    """The size of every copy out of a file or a clone."""
    sizes = []
    for name in ("_read_range", "_read_rows", "_copy_strided"):
        real = getattr(storage, name)
        monkeypatch.setattr(storage, name, lambda *a, real=real: (sizes.append(a[-1].nbytes), real(*a)))
    return sizes


def peak_allocation(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_kind
@each_placement
def test_placing_needs_no_bytes_and_keeps_name_and_link(folder, key, placed):
    weight = load_theta(folder)[key]
    (folder / "model.safetensors").unlink()
    before = placed(weight)
    moved = before.place([2, 3])
    assert (before.devices, moved.devices, moved.name) == ((0, 1), (2, 3), key)
    assert moved != before == moved.place([0, 1])
    for rank, shard in enumerate(moved.shards):
        assert shard.is_alias_of(weight)
        assert (shard.name, shard.stored_keys) == (key, weight.stored_keys)
        assert shard.nbytes == moved.shard_nbytes(rank)
    with pytest.raises(ShardcError, match="cannot read"):
        moved.shards[0].read()


@each_kind
@pytest.mark.parametrize("placed", [lambda weight: weight, *PLACEMENTS.values()], ids=["whole", *PLACEMENTS])
def test_a_clone_is_new_data_copied_once(folder, copied, key, placed):
    weight = load_theta(folder)[key]
    original, clones = placed(weight), []
    assert peak_allocation(lambda: clones.append(original.clone())) < 1.1 * weight.nbytes
    assert sum(copied) == weight.nbytes
    (clone,) = clones
    assert key in original.stored_keys
    assert not clone.stored_keys
    assert clone != original
    assert len({original.name, clone.name, original.clone().name}) == 3
    assert not clone.is_alias_of(original)
    assert not clone.clone().is_alias_of(clone)
    assert getattr(clone, "devices", None) == getattr(original, "devices", None)
    expected = [shard.read() for shard in getattr(original, "shards", [original])]
    (folder / "model.safetensors").unlink()
    for shard, array in zip(getattr(clone, "shards", [clone]), expected, strict=True):
        assert not shard.is_alias_of(weight)
        shard.read().fill(0)  # a read is a copy too
        np.testing.assert_array_equal(shard.read(), array)


def test_equality_compares_the_link(save):
    arrays = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}
    first, again, other = (load_theta(save(arrays, folder=name)) for name in ("one", "one", "two"))
    assert first["a"] == again["a"] != other["a"]
    assert first["a"].is_alias_of(again["a"][1:])
    assert not first["a"].is_alias_of(other["a"])
    assert not first["a"].is_alias_of(first["b"])


@each_kind
@each_placement
def test_a_load_copies_each_byte_once_straight_into_place(folder, copied, key, placed):
    shard = placed(load_theta(folder)[key]).place([4, 5]).shards[1]
    for part in shard.parts().values():
        destination = np.empty(part.shape, part.dtype)
        assert peak_allocation(lambda: part.read_into(destination)) < 20_000  # noqa: B023
    assert sum(copied) == shard.nbytes


@each_kind
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("count", [1, 2, 5, 7])
def test_shards_tile_the_weight(folder, key, dim, count):
    shards = load_theta(folder)[key].split(dim, range(count)).shards
    np.testing.assert_array_equal(np.concatenate([shard.read() for shard in shards], dim), EXPECTED[key])
    assert shards[0].shape[dim] - shards[-1].shape[dim] in (0, 1)
    assert {shard.is_contiguous() for shard in shards} == {dim == 0 or count == 1}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda weight: weight.split(2, [0, 1]), "has no dimension 2"),
        (lambda weight: weight.split(0, range(1025)), "over 1025 devices"),
        (lambda weight: weight.split(0, []), "over 0 devices"),
        (lambda weight: weight.replicate([1, 1]), "distinct devices"),
        (lambda weight: weight.split(0, [0, 1]).place([2]), "has 2 shards"),
        (lambda weight: weight.shard(Split(0, (((0, 2000),),)), [0]), "0:2000 is not a range"),
    ],
)
def test_impossible_placements_are_refused(folder, action, message):
    with pytest.raises(InputError, match=message):
        action(load_theta(folder)["dense"])


def test_a_file_that_changed_after_loading_is_not_read(folder):
    weight = load_theta(folder)["dense"]
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(InputError, match="changed after its header was read"):
        weight.read()


def test_a_tied_head_is_an_alias_that_is_not_counted(save):
    arrays = {"model.embed_tokens.weight": np.ones((4, 2), np.float32)}
    theta = load_theta(save(arrays, {"tie_word_embeddings": True}))
    assert theta["lm_head.weight"].name == "lm_head.weight"
    assert theta["lm_head.weight"].is_alias_of(theta["model.embed_tokens.weight"])
    assert list(theta) == list(arrays)
    assert "lm_head.weight" not in theta
    with pytest.raises(KeyError):
        load_theta(save(arrays, {"tie_word_embeddings": False}))["lm_head.weight"]


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def test_a_huge_checkpoint_loads_without_heavy_imports(tmp_path):
    script = """
import sys, sharding
print("numpy" in sys.modules)
theta = sharding.load_theta(sys.argv[1])
print(sum(weight.nbytes for weight in theta.values()) // 2, *{"torch", "huggingface_hub"} & set(sys.modules))
"""
    assert python(script, write_sparse_llama(tmp_path, "405B")) == ["False", "405853388800"]


def test_gathering_columns_leaves_the_file_out_of_resident_memory(tmp_path):
    # The process's own high-water mark: `getrusage` would also count the test run that started it.
    script = """
import re, sys, sharding
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
weight = sharding.load_theta(sys.argv[1])["w"]
before = peak()
weight[:, :64].read()
print(sum(map(len, weight[:, 64:].chunks(1 << 20))), peak() - before)
"""
    streamed, growth = map(int, python(script, write_sparse_checkpoint(tmp_path, {}, {"w": (2**15, 2048)})))
    assert streamed == 2**16 * (2048 - 64)
    assert growth < 32 << 20
