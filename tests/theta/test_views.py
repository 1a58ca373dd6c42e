import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from sharding import InputError, load_theta
from sharding.theta import Piece, assemble, stack, storage


def random_index(rng, shape):
    items = []
    for size in shape:
        bounds = [rng.choice([None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        as_number = size and rng.random() < 0.15
        items.append(rng.randrange(-size, size) if as_number else slice(*bounds, rng.choice([1, 1, 1, 2, 3])))
    if items and rng.random() < 0.3:
        items[rng.randrange(len(items))] = ...
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def random_step(rng, shape):
    """A function that makes the same view of a lazy tensor and of a torch tensor."""
    index = random_index(rng, shape)
    if not shape:
        return lambda tensor: tensor[index]
    a, b = (rng.randrange(-len(shape), len(shape)) for _ in range(2))
    return rng.choice(
        [lambda t: t[index], lambda t: t[index], lambda t: t.transpose(a, b), lambda t: t.squeeze(a)]
    )


def random_ranges(rng, size):
    edges = sorted(rng.choices(range(size + 1), k=2 * rng.randint(1, 3)))
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b] or [(0, size)]


@pytest.mark.parametrize("window", [24, storage.WINDOW_BYTES])
def test_views_match_torch_and_numpy(save, monkeypatch, window):
    monkeypatch.setattr(storage, "WINDOW_BYTES", window)
    rng = random.Random(window)
    shapes = [[rng.choice([1, 1, 2, 5, 7]) for _ in range(rng.randint(0, 4))] for _ in range(300)]
    arrays = {str(n): np.arange(np.prod(s), dtype=rng.choice("hfd")).reshape(s) for n, s in enumerate(shapes)}
    theta = load_theta(save(arrays))
    verdicts = set()
    for key, array in arrays.items():
        whole = theta[key] if rng.random() < 0.8 else theta[key].clone()
        view, expected = whole, torch.from_numpy(array)
        for _ in range(4):
            step = random_step(rng, view.shape)
            view, expected = step(view), step(expected)
            np.testing.assert_array_equal(view.read(), expected.numpy(), strict=True)
            assert view.is_contiguous() == expected.is_contiguous() == expected.numpy().flags.c_contiguous
            assert view.is_alias_of(whole)
            verdicts.add(view.is_contiguous())
    assert verdicts == {True, False}


def test_the_stride_of_a_dimension_of_size_one_means_nothing(save):
    matrix = load_theta(save({"m": np.zeros((13, 13), np.float32)}))["m"]
    assert replace(matrix, shape=(1, 1, 13, 13), strides=(0, 0, 13, 1)).is_contiguous()
    assert matrix[2:3].transpose(0, 1).is_contiguous()
    assert not matrix[:, 2:3].squeeze(1).is_contiguous()
    assert not matrix.transpose(0, 1).is_contiguous()


@pytest.mark.parametrize("index", [4, -5, (0, 0, 0), (..., ...), slice(None, None, -1)])
def test_a_bad_index_is_an_index_error(save, index):
    with pytest.raises(IndexError):
        load_theta(save({"m": np.zeros((4, 4), np.float32)}))["m"][index]


def test_there_is_no_data_to_fall_through_to(save):
    with pytest.raises(TypeError, match=r"call `read\(\)`"):
        np.asarray(load_theta(save({"m": np.zeros(4, np.float32)}))["m"])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_cuts_of_stacks_read_stream_and_reassemble(save, dtype):
    rng = random.Random(1)
    experts = np.random.default_rng(0).normal(size=(5, 9, 8)).astype(dtype)
    theta = load_theta(save({f"e{n}": expert for n, expert in enumerate(experts)}))
    for _ in range(60):
        view, expected = rng.choice(
            [(stack(list(theta.values()), "all"), experts), (theta["e3"], experts[3])]
        )
        for _ in range(rng.randint(0, 3)):
            dim = rng.randrange(expected.ndim)
            ranges = random_ranges(rng, expected.shape[dim])
            size = view.cut_nbytes(dim, ranges)
            view, expected = view.cut(dim, ranges), expected.take(np.r_[*(slice(*r) for r in ranges)], dim)
            assert size == view.nbytes == expected.nbytes
        limit = rng.choice([4, 50, 10**6])
        chunks = list(view.chunks(limit))
        again = assemble(theta, "again", view.shape, view.dtype, view.pieces())
        spaced = np.zeros((*view.shape, 2), dtype)
        view.read_into(spaced[..., 1])
        assert view.shape == expected.shape
        assert max(map(len, chunks)) <= limit
        assert b"".join(chunks) == again.read().tobytes() == spaced[..., 1].tobytes() == expected.tobytes()
        assert not spaced[..., 0].any()


def test_pieces_name_keys_and_index_ranges(save):
    theta = load_theta(save({key: np.zeros((6, 4), np.float32) for key in "ab"}))
    assert theta["a"].cut(0, [(0, 1), (1, 2), (4, 5)]).pieces() == (
        Piece("a", ((0, 2), (0, 4)), (0, 0)),
        Piece("a", ((4, 5), (0, 4)), (2, 0)),
    )
    assert stack([theta["a"], theta["b"]], "ab")[1:, :, 2:].pieces() == (
        Piece("b", ((0, 6), (2, 4)), (0, 0, 0)),
    )
    for view in (theta["a"][:4].transpose(0, 1), theta["a"][::2], theta["a"][0], theta["a"].clone()):
        with pytest.raises(InputError):
            view.pieces()


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([Piece("b", ((0, 4),), (0,))], "has no tensor `b`"),
        ([Piece("half", ((0, 4),), (0,))], "`half` is stored as float16, but float32 is needed"),
        ([Piece("a", ((2, 6),), (0,))], r"`a` has shape \[4\], but \[2:6\] is needed"),
        ([Piece("a", ((0, 4), (0, 1)), (0,))], r"`a` has shape \[4\]"),
        ([Piece("a", ((0, 3),), (0,))], "do not fill"),
        ([Piece("a", ((0, 4),), (1,))], "do not fill"),
        ([Piece("a", ((0, 2),), (0,)), Piece("a", ((0, 2),), (1,))], "do not fill"),
        ([], "do not fill"),
    ],
)
def test_pieces_that_do_not_make_the_tensor_are_refused(save, pieces, message):
    theta = load_theta(save({"a": np.zeros(4, np.float32), "half": np.zeros(4, np.float16)}))
    with pytest.raises(InputError, match=message):
        assemble(theta, "x", (4,), np.dtype("float32"), pieces)


def test_unlike_experts_and_unlike_destinations_are_refused(save):
    theta = load_theta(save({"a": np.zeros((2, 4), np.float32), "b": np.zeros((2, 4), np.float16)}))
    with pytest.raises(InputError, match=r"`b` is float16\[2, 4\] values, but `a` is float32"):
        stack([theta["a"], theta["b"]], "ab")
    with pytest.raises(ValueError, match="the destination is int32"):
        theta["a"].read_into(np.empty((2, 4), np.int32))
