import json
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sharding import InputError, load_theta
from sharding.theta import Quantization, assemble, stack
from tests.support import packers
from tests.support.quantized import SCHEMES, write_quantized

KEYS = [f"model.layers.0.mlp.experts.{n}.up_proj.weight" for n in range(3)]
FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def compressed(layout="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def parts(**shapes):
    dtypes = {"weight": ml_dtypes.float8_e4m3fn, "weight_packed": np.int32, "weight_zero_point": np.int32}
    return {f"m.{name}": np.ones(shape, dtypes.get(name, np.float32)) for name, shape in shapes.items()}


def quantize(folder, scheme, shape, **sizes):
    (folder / "float").mkdir()
    generator = torch.Generator().manual_seed(0)
    tensors = {key: (torch.randn(shape, generator=generator) + 0.5).bfloat16() for key in KEYS}
    save_file(tensors | {"model.norm.weight": torch.ones(4)}, folder / "float" / "model.safetensors")
    (folder / "float" / "config.json").write_text('{"model_type": "mixtral"}')
    return map(load_theta, write_quantized(folder / "float", folder, scheme, **sizes))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_cut_on_the_granule_has_the_writers_numbers(tmp_path, scheme):
    theta, twin = quantize(tmp_path, scheme, (48 if scheme == "awq" else 43, 128), block=(8, 32))
    assert {key for key in theta if "input_scale" not in key} == set(twin)
    assert theta["model.norm.weight"].quantization is None
    assert theta[KEYS[0]].nbytes < twin[KEYS[0]].nbytes / 2
    rng = random.Random(0)
    stacked = stack([theta[key] for key in KEYS], "experts"), np.stack([twin[key].read() for key in KEYS])
    for _ in range(20):
        view, expected = rng.choice([stacked, (theta[KEYS[1]], twin[KEYS[1]].read())])
        for dim in rng.sample(range(expected.ndim), rng.randint(0, 2)):
            edges = [*range(0, view.shape[dim], view.granule(dim)), view.shape[dim]]
            edges = sorted(rng.sample(edges, rng.choice([2, 4])))
            ranges = list(zip(edges[::2], edges[1::2], strict=True))
            size = view.cut_nbytes(dim, ranges)
            view, expected = view.cut(dim, ranges), expected.take(np.r_[*(slice(*r) for r in ranges)], dim)
            assert view.nbytes == size
        # Dividing by a global scale and multiplying by its reciprocal differ in the last bit.
        np.testing.assert_allclose(view.read(), expected, 3e-7 * (scheme == "ct-nvfp4"), strict=True)
        for part in view.parts().values():
            loaded = assemble(theta, "part", part.shape, part.dtype, part.pieces())
            assert loaded.read().tobytes() == part.read().tobytes()


def test_groups_that_do_not_divide_by_the_devices_are_kept_whole(tmp_path):
    theta, _ = quantize(tmp_path, "int4-asymmetric", (20, 80))
    weight = theta[KEYS[0]]
    assert weight.quantization == Quantization("int4", (1, 16))
    assert [shard.shape for shard in weight.split(0, [0, 1]).shards] == [(16, 80), (4, 80)]
    shard = weight.split(1, [0, 1]).shards[0]
    stored = {role: (part.dtype.name, part.shape) for role, part in shard.parts().items()}
    assert stored == {
        "values": ("int32", (20, 6)),
        "scale": ("bfloat16", (20, 3)),
        "zero_point": ("int32", (3, 3)),
    }
    with pytest.raises(InputError, match="0:40 cuts inside a quantization group"):
        weight[:, :40]
    with pytest.raises(InputError, match="has to stay last"):
        weight.cut(0, [(16, 20), (0, 8)])
    with pytest.raises(InputError, match="over 6 devices"):
        weight.split(1, range(6))


def test_groups_tell_that_the_last_word_is_padded(tmp_path):
    theta, twin = quantize(tmp_path, "int4-group", (4, 36), group=12)
    assert theta[KEYS[0]].granule(1) == 24
    np.testing.assert_array_equal(theta[KEYS[0]][:, 24:].read(), twin[KEYS[0]].read()[:, 24:], strict=True)


def test_a_block_larger_than_the_weight_allows_any_cut(tmp_path):
    theta, twin = quantize(tmp_path, "fp8-block", (200, 48), block=(128, 128))
    assert theta[KEYS[0]].quantization.block == (128, 0)
    np.testing.assert_array_equal(theta[KEYS[0]][128:, 5:9].read(), twin[KEYS[0]].read()[128:, 5:9])


@pytest.mark.parametrize(("scale", "block"), [((), (0, 0)), ((1,), (0, 0)), ((1, 1), (0, 0)), ((8,), (1, 0))])
def test_scales_may_lack_dimensions_of_size_one(save, scale, block):
    arrays = parts(weight=(8, 8), input_scale=())
    arrays["m.weight_scale"] = np.arange(2, 2 + np.prod(scale), dtype=np.float32).reshape(scale)
    theta = load_theta(save(arrays, {"text_config": {"quantization_config": FP8}}))
    assert set(theta) == {"m.weight", "m.input_scale"}
    assert theta["m.weight"].quantization.block == block
    expected = np.ones((8, 8)) * arrays["m.weight_scale"].reshape(-1, 1)
    np.testing.assert_array_equal(
        stack([theta["m.weight"]] * 2, "two")[1:, 2:5, 1:].read()[0], expected[2:5, 1:]
    )


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("gptq", {"packing_format": "auto_round:auto_gptq"}),
        ("gptq-v2", {"packing_format": "auto_round"}),
        ("awq", {"packing_format": "auto_round:auto_awq"}),
        ("awq", {"quant_method": "awq", "zero_point": False}),
        ("gptq-8", {"extra_config": {"m": {"bits": 8}, "head": {"bits": 16, "data_type": "fp"}}}),
    ],
)
def test_auto_round(save, scheme, settings):
    stored, twin = packers.pack(torch.randn(16, 64, generator=torch.manual_seed(0)), scheme, 32, None)
    arrays = {f"m.{key}": it.contiguous().numpy() for key, it in stored.items() if key != "g_idx"}
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"} | settings
    np.testing.assert_array_equal(
        load_theta(save(arrays, {"quantization_config": settings}))["m.weight"].read(), twin
    )


def test_targets_decide_between_schemes_of_equal_shapes(save, refusal):
    settings = compressed(group_size=16)
    settings["config_groups"]["wide"] = {
        "targets": ["re:.*down$"],
        "weights": {"num_bits": 8, "group_size": 8},
    }
    shapes = parts(weight_packed=(2, 4), weight_scale=(2, 2))
    arrays = {f"{module}{key[1:]}": array for module in ("up", "down") for key, array in shapes.items()}
    theta = load_theta(save(arrays, {"quantization_config": settings}))
    assert (theta["up.weight"].shape, theta["down.weight"].shape) == ((2, 32), (2, 16))
    settings["config_groups"]["wide"]["targets"] = ["Linear"]
    assert "more than one" in refusal(save(arrays, {"quantization_config": settings})).message


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"quant_method": name}, f"quant_method: {name}") for name in ("hqq", "bitsandbytes", "exl2")),
        ({"load_in_8bit": True}, "load_in_8bit: True"),
        ({"group_size": 64, "bits": 4}, "bits: 4"),
        (FP8 | {"weight_block_size": [0, 4]}, "weight_block_size: [0, 4]"),
        (compressed("int-quantized", actorder="group"), "actorder: group"),
        ({"quant_method": "gptq", "bits": 3}, "bits: 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format: marlin"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "data_type: mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "mlx"}, "packing_format: mlx"),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"a": 1}}, "rotation_config: {'a': 1}"),
        ({"quant_method": "awq", "version": "gemv"}, "version: gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend: llm-awq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo: W4A16_AWQ"),
        (compressed(num_bits=3), "num_bits: 3"),
        (compressed(type="float", num_bits=6), "num_bits: 6"),
        (compressed(strategy="token"), "strategy: token"),
        (compressed(group_size="8"), "group_size: 8"),
        (compressed(strategy="tensor", symmetric=False), "symmetric: False"),
        (compressed("marlin-24"), "format: marlin-24"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "format: sparse-bitmask"),
        (compressed() | {"transform_config": {"u": 1}}, "transform_config: {'u': 1}"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16: ['Linear']"),
    ],
)
def test_other_schemes_are_refused_by_name_at_their_line(save, refusal, settings, named):
    error = refusal(save(parts(bias=(2,)), {"quantization_config": settings}))
    assert f"`{named}`" in error.message
    assert json.dumps(named.partition(":")[0]) in error.at.text


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        (FP8, parts(weight=(8, 8)), "needs one of `m.weight_scale` and `m.weight_scale_inv`"),
        (FP8, parts(weight=(8, 8), weight_scale=(), weight_scale_inv=()), "needs one of"),
        (FP8, parts(weight=(8, 8), weight_scale_inv=(2, 4)), "`m.weight_scale_inv` float32[2, 4]"),
        (FP8, parts(weight=(2, 2, 8, 8), weight_scale=()), "none of"),
        (FP8, parts(weight_scale=()) | {"m.weight": np.ones((8, 8), np.float32)}, "none of"),
        (FP8, parts(weight=(8, 8)) | {"m.weight_scale": np.ones((2, 2), np.int8)}, "int8[2, 2]"),
        (FP8, {"m.gate_up_proj": np.ones((2, 8, 8), ml_dtypes.float8_e4m3fn)}, "needs one of"),
        (compressed(symmetric=False), parts(weight_packed=(8, 2), weight_scale=(8, 2)), "none of"),
        (compressed(), parts(weight_packed=(8, 2), weight_scale=(8, 2), weight=(8, 16)), "`m.weight`"),
        (compressed(actorder="group"), parts(weight_packed=(8, 2), weight_scale=(8, 2)), "none of"),
        (FP8, parts(weight=(8, 8), weight_scale=(), weight_scale_2=()), "none of"),
        (None, {"m.W_q": np.ones((8, 8), np.uint8)}, "HQQ"),
        (None, parts(weight=(8, 8), weight_scale=()), "declares no quantized weights"),
        (None, {"m.qweight": np.ones((8, 8), np.int32)}, "declares no quantized weights"),
    ],
)
def test_parts_that_disagree_with_the_config_are_refused(save, refusal, settings, arrays, message):
    assert message in refusal(save(arrays, {"model_type": "llama", "quantization_config": settings})).message


def test_an_own_modules_tensors_are_left_as_they_are(save):
    arrays = parts(weight=(8, 8), weight_scale=(), qweight=(2,))
    assert set(load_theta(save(arrays))) == set(arrays)
