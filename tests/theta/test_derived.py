"""Derived weights as descriptions: any box of one has the same bytes, and reads only its own."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from sharding.errors import InputError
from sharding.theta import derived, load_theta, quantizing, rounding, storage
from sharding.theta.deriving import with_changes, with_dtypes, with_expanded, with_quantized
from sharding.theta.merging import Change, LowRank
from sharding.theta.quantizing import QuantizeRecipe

BF16 = np.dtype(ml_dtypes.bfloat16)


def theta_of(folder, **tensors):
    save_file(tensors, folder / "model.safetensors")
    return load_theta(folder)


def noise(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def set_block(monkeypatch, size):
    for module in (derived, quantizing):
        monkeypatch.setattr(module, "BLOCK", size)


def relative(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(300, 204), (3, 44, 96)])
@pytest.mark.parametrize(
    ("format", "group", "error"),
    [("int4", 32, 0.085), ("int8", 64, 0.007), ("fp8", 0, 0.03), ("int4", 0, 0.12)],
)
def test_shards_are_the_wholes_own_bytes(tmp_path, monkeypatch, format, group, error, shape, transposed):
    original = noise(*shape)
    theta = theta_of(tmp_path, w=original, gain=2 + noise(shape[-1 - transposed]) / 8)
    recipe = QuantizeRecipe(format, group, transposed, "gain")
    weight = with_quantized(theta, {"w": recipe}).quantized["w"]
    assert weight.stored_keys == {"w", "gain"}
    assert relative(weight.read(), original.astype(np.float32)) < error
    whole = weight.clone()
    set_block(monkeypatch, 500)
    for dim in range(len(shape)):
        for mine, theirs in zip(*(it.split(dim, [0, 1]).shards for it in (weight, whole)), strict=True):
            for role in reversed(list(mine.parts())):
                assert b"".join(mine.parts()[role].chunks(700)) == theirs.parts()[role].read().tobytes()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_reads_its_own_part_of_the_checkpoint_once(tmp_path, monkeypatch, dim):
    theta, read, copy = theta_of(tmp_path, w=noise(512, 1024)), [], storage.FileStorage.copy
    monkeypatch.setattr(storage.FileStorage, "copy", lambda *it: (read.append(it[-1].size), copy(*it)))
    shard = (
        with_quantized(theta, {"w": QuantizeRecipe("int4", 32)}).quantized["w"].split(dim, range(4)).shards[2]
    )
    assert not read
    shard.read()
    assert sum(read) == 512 * 1024 // 4


def test_the_search_beats_rounding_between_the_extremes_and_heeds_the_gain():
    x, even = noise(64, 8, 32, dtype=np.float32), np.ones((8, 32), np.float32)
    uneven = even * np.where(np.arange(32) < 2, 1, 1e-3).astype(np.float32)

    def errors(scale, zero):
        scale, zero = scale.astype(np.float32)[..., None], zero[..., None].astype(np.float32)
        return np.square(((np.rint(x / scale) + zero).clip(0, 15) - zero) * scale - x)

    step = np.ptp(x, axis=-1) / 15
    plain, searched = errors(step, np.rint(-x.min(-1) / step)), errors(*rounding.int4_grid(x, even))
    assert searched.sum() < 0.92 * plain.sum()
    assert (errors(*rounding.int4_grid(x, uneven)) * uneven).sum() < 0.4 * (searched * uneven).sum()


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("size", [0, 1e-20, 1, 1e20])
def test_groups_of_any_size_and_of_one_sign(tmp_path, format, size):
    original = np.stack([noise(64, dtype=np.float32), np.ones(64), -2 - np.arange(64) / 64]).astype(
        np.float32
    )
    theta = theta_of(tmp_path, w=original * np.float32(size))
    got = with_quantized(theta, {"w": QuantizeRecipe(format, 32)}).quantized["w"].read()
    assert relative(got / size, original) < 0.1 if size else not got.any()


def test_fp8_is_rounded_as_ml_dtypes_does():
    halves = np.arange(0x3800, 0x43E0, dtype=np.uint32)[:, None] << 16  # from below its least to 448
    numbers = (halves + np.array([0, 1, 0x8000, 0xFFFF, 0x80000001], np.uint32)).view(np.float32)
    assert rounding.as_fp8(numbers).tobytes() == numbers.astype(ml_dtypes.float8_e4m3fn).tobytes()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_weight_that_is_no_number_is_refused_by_name(tmp_path, bad):
    original = noise(16, 64)
    original[3, 5] = bad
    weight = with_quantized(theta_of(tmp_path, w=original), {"w": QuantizeRecipe("int8", 32)}).quantized["w"]
    with pytest.raises(InputError, match="`w` holds NaN or infinity"):
        weight.read()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_a_merged_weight_is_the_same_in_any_view(tmp_path, monkeypatch, dora, transposed):
    base, down, up, lengths = (
        noise(*shape, dtype=np.float32, seed=seed)
        for seed, shape in enumerate([(300, 1100), (24, 1100), (300, 24), (300,)])
    )
    wanted = base + 0.7 * up.astype(float) @ down
    wanted = wanted * (lengths / np.linalg.norm(wanted, axis=1))[:, None] if dora else wanted
    theta = theta_of(tmp_path, w=base.T.copy() if transposed else base, down=down, up=up, lengths=lengths)
    low_rank = LowRank(
        theta["down"], theta["up"], 0.7, transposed, magnitude=theta["lengths"] if dora else None
    )

    def merged():
        return with_changes(theta, None, {"w": Change(low_rank=low_rank)}, {})["w"]

    whole = merged().read()
    assert relative(whole, wanted.T if transposed else wanted) < 2e-7
    set_block(monkeypatch, 3000)
    for index in (np.s_[257:290, 3:4], np.s_[5:, 261:], np.s_[7], np.s_[::5, 2::3]):
        assert np.array_equal(merged()[index].read(), whole[index])
    assert np.array_equal(merged().transpose(0, 1).read(), whole.T)


def test_a_cast_warns_once_and_only_if_it_loses_digits(tmp_path):
    wide = noise(40, 8, dtype=np.float32)
    theta = theta_of(tmp_path, exact=noise(8).astype(np.float32), a=wide, b=wide.copy(), huge=wide * 1e6)
    warnings = []
    theta.observer.warn = warnings.append
    cast = with_dtypes(theta, {"exact": BF16, "a": BF16, "b": BF16, "huge": np.dtype(np.float16)})
    assert np.array_equal(cast["exact"].read(), noise(8))
    assert not warnings
    assert all(np.array_equal(cast[key].read(), wide.astype(BF16)) for key in "ab")
    assert [it[:52] for it in warnings] == ["casting `a` and its like from float32 to the bundle'"]
    with pytest.raises(InputError, match="which float16 cannot hold"):
        cast["huge"].read()


def test_any_box_of_an_expanded_weight(tmp_path):
    theta = with_quantized(theta_of(tmp_path, w=noise(20, 72)), {"w": QuantizeRecipe("int4", 32)})
    assert np.array_equal(
        with_expanded(theta)["w"][3:17, 30:70].read(), theta.quantized["w"].read()[3:17, 30:70]
    )
