"""Quantize a small float checkpoint, and write its dequantized twin with code that shares none of ours."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import packers

FP8_SCHEMES = ("fp8-tensor", "fp8-channel", "fp8-block", "fp8-e5m2", "fp8-e8m0")
_COMPRESSED = {  # format, and the arguments of the weights
    "ct-fp8-channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "ct-fp8-block": ("float-quantized", {"type": "float", "strategy": "block"}),
    "int8-tensor": ("int-quantized", {"strategy": "tensor"}),
    "int8-channel": ("int-quantized", {"strategy": "channel"}),
    "int8-group": ("int-quantized", {"strategy": "group"}),
    "int8-asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "int8-packed": ("pack-quantized", {"strategy": "group"}),
    "int8-packed-asymmetric": ("pack-quantized", {"strategy": "group", "symmetric": False}),
    "int4-channel": ("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "int4-group": ("pack-quantized", {"num_bits": 4, "strategy": "group"}),
    "int4-asymmetric": ("pack-quantized", {"num_bits": 4, "strategy": "group", "symmetric": False}),
    "ct-nvfp4": ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group"}),
    "ct-mxfp4": ("mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "group"}),
    "ct-mxfp8": ("mxfp8-quantized", {"type": "float", "strategy": "group"}),
}
SCHEMES = (*FP8_SCHEMES, *_COMPRESSED, *packers.SCHEMES)


def write_quantized(source, folder, scheme, *, group=16, block=(16, 16)):
    """Write `folder`/quantized and its float32 twin `folder`/dequantized, and return both paths.

    Every projection in the layers is quantized, experts' too; routers, embeddings and the head are not.
    `group` must divide the projections' input widths. Blocks need not divide anything.
    """
    source, stored, twin, ignored = Path(source), {}, {}, {"lm_head"}
    for path in sorted(source.glob("*.safetensors")):
        for key, tensor in load_file(path).items():
            module, _, leaf = key.rpartition(".")
            matrix = leaf == "weight" and tensor.ndim == 2 and "layers." in key
            if matrix and not module.endswith((".gate", ".router")):
                quantize = (
                    _fp8 if scheme in FP8_SCHEMES else _compressed if scheme in _COMPRESSED else packers.pack
                )
                parts, twin[key] = quantize(tensor, scheme, group, block)
                stored |= {f"{module}.{name}": part for name, part in parts.items()}
            else:
                stored[key], twin[key] = tensor, tensor.float() if tensor.is_floating_point() else tensor
                ignored |= {module} if matrix else set()
    settings = {"quantization_config": _quantization_config(scheme, group, block, sorted(ignored))}
    return (
        _save(source, Path(folder, "quantized"), stored, settings),
        _save(source, Path(folder, "dequantized"), twin, {"dtype": "float32"}),
    )


def _save(source, folder, tensors, settings):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.index.json"))
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _blocks(weight, rows, columns):
    """The weight as [block row, block column, rows, columns], padded with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unfold(0, rows, rows).unfold(1, columns, columns)


def _fp8(weight, scheme, group, block):
    weight = weight.float()
    dtype = torch.float8_e5m2 if scheme == "fp8-e5m2" else torch.float8_e4m3fn
    size = {"fp8-block": block, "fp8-e8m0": block, "fp8-channel": (1, weight.shape[1])}.get(
        scheme, weight.shape
    )
    scale = _blocks(weight, *size).abs().amax((2, 3)).clamp(min=1e-12) / torch.finfo(dtype).max
    scale = scale.log2().ceil().exp2() if scheme == "fp8-e8m0" else scale
    spread = torch.kron(scale, torch.ones(*size))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(dtype)
    scales = {"fp8-block": {"weight_scale_inv": scale}, "fp8-channel": {"weight_scale": scale}}
    scales["fp8-e8m0"] = {"weight_scale_inv": scale.to(torch.float8_e8m0fnu)}
    parts = scales.get(scheme) or {"weight_scale": scale.reshape(())}
    return {"weight": values, **parts}, values.float() * spread


def _package_scheme(scheme, group, block):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    layout, arguments = _COMPRESSED[scheme]
    sizes = {"group": {"group_size": group}, "block": {"block_structure": list(block)}}
    sizes["tensor_group"] = {"group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    if "mx" in scheme:
        sizes["group"] = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    weights = QuantizationArgs(**arguments, **sizes.get(arguments["strategy"], {}))
    return QuantizationScheme(targets=["Linear"], weights=weights, format=layout)


def _compressed(weight, scheme, group, block):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    package_scheme = _package_scheme(scheme, group, block)
    strategy = package_scheme.weights.strategy
    size = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": block}
    blocks = _blocks(weight, *size.get(strategy, (1, package_scheme.weights.group_size)))
    low, high = blocks.amin((2, 3)), blocks.amax((2, 3))
    if strategy == "tensor":
        low, high = low.reshape(1), high.reshape(1)
    overall = generate_gparam(low.min(), high.max()) if strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(low, high, package_scheme.weights, overall)
    compressor = BaseCompressor.get_value_from_registry(_COMPRESSED[scheme][0])
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    parts = compressor.compress(
        state | ({} if overall is None else {"weight_global_scale": overall}), package_scheme
    )
    # The package expands in the scale's dtype or in bfloat16, and the twin must not be rounded.
    if scheme in ("ct-nvfp4", "ct-mxfp4"):
        values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
        return parts, dequantize(values, scale.float(), None, package_scheme.weights, global_scale=overall)
    unrounded = {} if scheme == "ct-mxfp8" else {"weight_scale": scale.float()}
    return parts, compressor.decompress(parts | unrounded, package_scheme)["weight"].float()


def _quantization_config(scheme, group, block, ignored):
    if scheme in packers.SCHEMES:
        return packers.settings(scheme, group)
    if scheme in FP8_SCHEMES:
        return {
            "quant_method": "fbgemm_fp8" if scheme == "fp8-channel" else "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block) if scheme in ("fp8-block", "fp8-e8m0") else None,
            "modules_to_not_convert": ignored,
        }
    from compressed_tensors.quantization import QuantizationConfig

    return QuantizationConfig(
        config_groups={"group_0": _package_scheme(scheme, group, block)},
        format=_COMPRESSED[scheme][0],
        quantization_status="compressed",
        ignore=ignored,
    ).model_dump(mode="json")
