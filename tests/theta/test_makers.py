"""Weights that their formats' own packages pack, against what those packages unpack.

`scripts/check-formats` puts the packages at MAKERS. They want other releases of torch and transformers, so
only the files that pack are run.
"""

import __future__

import ast
import json
import math
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from sharding import load_theta
from tests.support import packers

pytestmark = pytest.mark.formats
WEIGHT = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) + 0.8


def definitions(file, *names, **scope):
    """These functions and classes of a maker's file, without what the file imports."""
    tree = ast.parse(Path(os.environ["MAKERS"], file).read_text())
    tree.body = [it for it in tree.body if getattr(it, "name", None) in names]
    scope |= {"torch": torch, "nn": torch.nn}
    exec(compile(tree, file, "exec", flags=__future__.annotations.compiler_flag), scope)
    return SimpleNamespace(**scope)


def read(folder, parts, settings):
    save_file({f"m.{key}": it.contiguous() for key, it in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    return load_theta(folder)["m.weight"].read()


def test_autoawq(tmp_path):
    values, scale, zero, groups = packers.rounded(WEIGHT, 4, 32)
    layer = torch.nn.Linear(128, 64, bias=False)
    layer.weight.data = wanted = (values - zero[:, groups]) * scale[:, groups].float()
    awq = definitions("awq/modules/linear/gemm.py", "WQLinear_GEMM", get_best_device=lambda: "cpu")
    packed = awq.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scale.T, zeros=zero.T)
    np.testing.assert_array_equal(read(tmp_path, packed.state_dict(), packers.settings("awq", 32)), wanted)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("packing", ["auto_round", "auto_round:auto_gptq", "auto_round:auto_awq"])
def test_auto_round(tmp_path, packing, symmetric):
    values, scale, zero, groups = packers.rounded(WEIGHT - 0.8, 4, 32)
    zero = torch.full_like(zero, 8) if symmetric else zero
    layer = torch.nn.Linear(128, 64, bias=False)
    layer.weight.data = wanted = (values - zero[:, groups]) * scale[:, groups].float()
    scope = {"math": math, "np": np, "transformers": transformers, "get_packing_device": lambda _: "cpu"}
    scope |= {
        "requires_generic_bit_packing": lambda _: False,
        "SUPPORTED_BITS": (4,),
        "SUPPORTED_AWQ_BITS": (4,),
    }
    zeros = 8 if symmetric else zero
    if "awq" in packing:
        awq = definitions("auto_round/export/export_to_awq/utils.py", "WQLinear_GEMM", **scope)
        packed = awq.WQLinear_GEMM.from_linear(
            layer, 4, 32, scales=scale.T, zeros=zeros if symmetric else zero.T
        )
    else:
        file = f"auto_round_extension/torch/qlinear_torch{'_zp' if 'gptq' in packing else ''}.py"
        packed = definitions(
            file, "QuantLinear", GenericBitPackingMixin=type("Mixin", (), {}), **scope
        ).QuantLinear(4, 32, 128, 64, False)
        packed.device = "cpu"
        packed.pack(layer, scale, zeros)
    settings = {
        "quant_method": "auto-round",
        "packing_format": packing,
        "bits": 4,
        "group_size": 32,
        "sym": symmetric,
    }
    np.testing.assert_array_equal(read(tmp_path, packed.state_dict(), settings), wanted)


@pytest.mark.parametrize("scheme", ["gptq", "gptq-v2", "gptq-ordered", "gptq-8", "gptq-2"])
def test_gptqmodel(tmp_path, scheme):
    settings = packers.settings(scheme, 32)
    bits, is_ordered = settings["bits"], settings["desc_act"]
    values, scale, zero, groups = packers.rounded(
        WEIGHT.where(torch.arange(64)[:, None] % 3 > 0, WEIGHT.abs()), bits, 32, is_ordered
    )
    assert (zero == 0).any()  # which version 1 stores by borrowing
    layer = torch.nn.Linear(128, 64, bias=False)
    layer.weight.data = wanted = (values - zero[:, groups]) * scale[:, groups].float()
    tree = ast.parse(Path(os.environ["MAKERS"], "gptqmodel/nn_modules/qlinear/__init__.py").read_text())
    (method,) = (it for it in ast.walk(tree) if getattr(it, "name", None) == "pack_original")
    scope = {"t": torch, "nn": torch.nn, "np": np, "math": math, "transformers": transformers}
    scope |= {"_ConvNd": torch.nn.Conv1d, "THREADPOOLCTL": SimpleNamespace(threadpool_limits=nullcontext)}
    exec(
        compile(ast.Module([method], []), "gptqmodel", "exec", flags=__future__.annotations.compiler_flag),
        scope,
    )
    packed = Packed(bits)
    scope["pack_original"](packed, layer, scale.float(), zero, groups.int())
    if scheme != "gptq-v2":
        silent = SimpleNamespace(info=SimpleNamespace(once=len))
        gptq = definitions(
            "gptqmodel/utils/model.py",
            "convert_gptq_v2_to_v1_format_module",
            BaseQuantLinear=Packed,
            log=silent,
        )
        gptq.convert_gptq_v2_to_v1_format_module(packed, packed)
    np.testing.assert_array_equal(read(tmp_path, packed.state_dict(), settings), wanted)


class Packed(torch.nn.Module):
    """What GPTQModel's packer asks of its layer."""

    def __init__(self, bits):
        super().__init__()
        self.bits, self.pack_factor, self.maxq, self.planar = bits, 32 // bits, 2**bits - 1, False
        self.pack_dtype, self.pack_dtype_bits = torch.int32, 32
        self.pack_np_dtype, self.pack_np_math_dtype = np.int32, np.uint32

    def qzero_format(self, format=None):
        return format


def test_modelopt(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.environ["MAKERS"]])
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, overall = NVFP4QTensor.quantize(WEIGHT, 16)
    wanted = packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    np.testing.assert_array_equal(read(tmp_path, parts, packers.settings("modelopt-nvfp4", 16)), wanted)
