"""The modules check no bounds, so the host refuses whatever does not fit."""

import ml_dtypes
import numpy as np
import pytest

from sharding.bundle import manifest as m
from sharding.errors import InputError
from sharding.runtime.inputs.forward import check_inputs
from sharding.runtime.tensor_files import read_inputs, write_outputs

SPECS = (
    m.InputSpec("ids", "int32", ("batch", "context"), below=100),
    m.InputSpec("types", "int32", ("batch", "context"), default=1),
    m.InputSpec("x", "bfloat16", ("batch", 2)),
)
MODEL = m.Model("custom", "forward", "float32", {}, SPECS, ())
MANIFEST = m.Manifest(1, "", "", MODEL, {"batch": 2, "context": 5}, m.Weights(None, {}, {}), ())
GOOD = {"ids": np.array([[0, 99, 5]]), "x": np.array([[0.5, -np.inf]])}


def test_lossless_conversions_are_made_and_defaults_filled_in():
    inputs = check_inputs(MANIFEST, GOOD)
    np.testing.assert_array_equal(inputs["ids"], np.int32([[0, 99, 5]]), strict=True)
    np.testing.assert_array_equal(inputs["types"], np.int32([[1, 1, 1]]), strict=True)
    assert inputs["x"].dtype == ml_dtypes.bfloat16
    assert inputs["x"].tolist() == [[0.5, -np.inf]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [[100]]}, "`ids` holds 100, but it indexes a table of 100 rows"),
        ({"ids": [[-1]]}, "`ids` holds -1"),
        ({"ids": [[2**32 + 1]]}, "`ids` holds 4294967297"),
        ({"ids": [[1.0]]}, "`ids` is float64, but the model takes int32"),
        ({"ids": [1]}, "`ids` has shape [1], but the model takes `ids` int32[batch, context]"),
        ({"ids": [[1] * 6]}, "`limits.context` is 5"),
        ({"ids": np.zeros((1, 0), int)}, "`context` must be at least 1"),
        ({"types": [[1, 1]]}, "so `context` is 2, but in `ids` it is 3"),
        ({"types": np.uint32([[2**31] * 3])}, "`types` is uint32, but the model takes int32"),
        ({"x": [[0.1, 0.2]]}, "`x` is float64, but the model takes bfloat16"),
        ({"x": [[1.0, 2.0, 3.0]]}, "`x` has shape [1, 3]"),
        ({"x": None}, "the input `x` is missing"),
        ({"typos": [[1, 1, 1]]}, "the model has no input `typos`"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    given = {name: np.asarray(value) for name, value in (GOOD | change).items() if value is not None}
    with pytest.raises(InputError) as caught:
        check_inputs(MANIFEST, given)
    assert message in caught.value.message


def test_files_keep_bfloat16_scalars_and_strided_arrays(tmp_path):
    values = {"half": np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16), "scalar": np.array(True)}
    write_outputs(tmp_path / "file", values)
    for name, array in read_inputs(tmp_path / "file").items():
        np.testing.assert_array_equal(array, values.pop(name), strict=True)
    assert not values
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
