"""Packers for the formats whose makers' packages are too heavy for every test run.

`scripts/check-formats` holds shardc against those packages themselves.
"""

import torch

SCHEMES = ("awq", "gptq", "gptq-v2", "gptq-ordered", "gptq-8", "gptq-2", "int4-ordered", "modelopt-nvfp4")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def settings(scheme, group):
    if scheme == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    if scheme == "modelopt-nvfp4":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    if scheme == "int4-ordered":
        weights = {"num_bits": 4, "group_size": group, "actorder": "group", "symmetric": False}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    return {
        "quant_method": "gptq",
        "bits": _bits(scheme),
        "group_size": group,
        "desc_act": scheme == "gptq-ordered",
        "checkpoint_format": "gptq_v2" if scheme == "gptq-v2" else "gptq",
    }


def _bits(scheme):
    return {"gptq-8": 8, "gptq-2": 2}.get(scheme, 4)


def in_words(numbers, bits, order=None):
    """Along the last dimension, which is padded to whole words."""
    count = 32 // bits
    fields = torch.nn.functional.pad(numbers.long(), (0, -numbers.shape[-1] % count)).unflatten(
        -1, (-1, count)
    )
    return (fields[..., order or list(range(count))] << torch.arange(0, 32, bits)).sum(-1).int()


def rounded(weight, bits, group, shuffled=False):
    """Unsigned values, each group's scale and zero point, and each column's group."""
    groups = torch.arange(weight.shape[1]) // group
    if shuffled:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(len(weight)))]
    members = [weight.float()[:, groups == it] for it in range(groups.max() + 1)]
    low = torch.stack([it.amin(1) for it in members], 1).clamp(max=0)
    high = torch.stack([it.amax(1) for it in members], 1).clamp(min=0)
    scale = ((high - low) / (2**bits - 1)).clamp(min=1e-4).half()
    zero = (-low / scale).round().clamp(0, 2**bits - 1)
    values = ((weight.float() / scale[:, groups]).round() + zero[:, groups]).clamp(0, 2**bits - 1)
    return values, scale, zero, groups


def pack(weight, scheme, group, _block):
    """The stored parts by the ends of their keys, and the float32 weight that they stand for."""
    if scheme == "modelopt-nvfp4":
        return _nvfp4(weight.float())
    bits = _bits(scheme)
    values, scale, zero, groups = rounded(weight, bits, group, scheme.endswith("ordered"))
    twin = (values - zero[:, groups]) * scale[:, groups].float()
    if scheme == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        words = {"qweight": in_words(values.T, 4, order), "qzeros": in_words(zero.T, 4, order)}
        return words | {"scales": scale.T}, twin
    if scheme == "int4-ordered":
        words = {"weight_packed": in_words(values, 4), "weight_zero_point": in_words(zero.T, 4).T}
        return words | {"weight_scale": scale, "weight_g_idx": groups.int()}, twin
    less = 0 if scheme == "gptq-v2" else in_words(torch.ones(32 // bits), bits)
    words = {"qweight": in_words(values, bits).T, "qzeros": in_words(zero.T, bits) - less}
    return words | {"scales": scale.T, "g_idx": groups.int()}, twin


def _nvfp4(weight):
    blocks, overall = weight.unflatten(-1, (-1, 16)), weight.abs().max() / (6 * 448)
    scale = (blocks.abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
    steps = (scale.float() * overall)[..., None]
    codes = ((blocks / steps)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes.flatten(1)[:, ::2] + 16 * codes.flatten(1)[:, 1::2]).to(torch.uint8)
    parts = {
        "weight": packed,
        "weight_scale": scale,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(1.0),
    }
    return parts, (E2M1[codes] * steps).flatten(1)
