"""What a checkpoint declares about quantization: the schemes in use, or a refusal that names the setting."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from sharding.errors import InputError
from sharding.theta.json_fields import Fields, Locate

SUPPORTED_HINT = (
    "shardc reads FP8, int8, packed int4, GPTQ, AWQ, AutoRound, MXFP4 and NVFP4; "
    "use such a checkpoint of this model, or the unquantized one"
)
# Where some writers put the settings that config.json lacks, and the method that each file implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_SIZE = Annotated[int, Meta(gt=0)]
_PER_TENSOR, _PER_CHANNEL, _MX, _NV = (0, 0), (1, 0), (1, 32), (1, 16)
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_e8m0", "float8_e5m2_e8m0")
_FORMATS = (
    *(None, "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# The kind of each of AutoRound's `packing_format`s, for a number of bits.
_AUTO_ROUND = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq{}"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq{}_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq{}"),
}


@dataclass(frozen=True)
class Scheme:
    kinds: tuple[str, ...]  # of `FORMATS`; the stored dtypes decide among them
    block: tuple[int, int]  # as in `Quantization`
    symmetric: bool = True
    targets: tuple[str, ...] = ()  # module names, class names, or `re:` and a pattern
    reorders: bool = False  # a stored table names each column's group
    stacks: bool = True  # all of a layer's experts may be in one tensor


def read_schemes(config: Mapping[str, Any], locate: Locate) -> tuple[Scheme, ...]:
    """Every scheme that a weight may be stored in; none for an unquantized checkpoint."""
    if (found := declared_quantization(config)) is None:
        return ()
    holder, key = found
    section = _Settings(holder, locate).section(key)
    if section.has("quantization"):  # as ModelOpt nests it
        return tuple(_modelopt(section.section("quantization")))
    if "quant_method" not in section.values:  # older bitsandbytes, and MLX
        for key in ("load_in_4bit", "load_in_8bit", "bits"):
            section.word(key, (None, False))
    if "expert_dtype" in holder:  # DeepSeek V4 has it beside the section
        section = section.with_defaults({"expert_dtype": holder["expert_dtype"]})
    implied = "modelopt" if section.has("quant_algo") else None
    return tuple(_METHODS[section.word("quant_method", tuple(_METHODS), implied)](section))


def declared_quantization(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], str] | None:
    """The object that holds the settings, and their key."""
    holders = [it for it in (config, config.get("text_config")) if isinstance(it, Mapping)]
    keys = ("quantization_config", "compression_config")
    return next(((holder, key) for holder in holders for key in keys if holder.get(key)), None)


class _Settings(Fields):
    """Whatever is wrong with these, the way out is another checkpoint."""

    def word(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key) if self.has(key) else default
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.invalid(key, "")
        return value

    def block(self, key: str) -> tuple[int, int]:
        if match := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", str(self.get(key))):  # an older spelling
            return int(match[1]), int(match[2])
        block: tuple[int, int] = self.read(key, tuple[_SIZE, _SIZE], "")
        return block

    def group(self, key: str) -> tuple[int, int]:
        return _PER_CHANNEL if self.get(key) == -1 else (1, self.read(key, _SIZE, ""))

    def invalid(self, key: str, expected: str) -> InputError:
        setting = f"`{key}: {self.values[key]!s:.60}`" if key in self.values else f"no `{key}`"
        at = self.locate(self.path + key) or self.locate(self.path.removesuffix("."))
        return InputError(f"quantization with {setting} is not supported", at=at, hint=SUPPORTED_HINT)


def _fp8(section: _Settings) -> Iterator[Scheme]:
    if section.word("expert_dtype", (None, "fp8", "fp4")) == "fp4":
        yield Scheme(("mxfp4",), _MX)
    block = section.block("weight_block_size") if section.get("weight_block_size") else (128, 128)
    # Writers of FP8 declare only blocks; a scale for the tensor or for each row shows in its shape.
    yield from (Scheme(_FLOAT8, each) for each in (block, _PER_TENSOR, _PER_CHANNEL))


def _fbgemm(section: _Settings) -> Iterator[Scheme]:
    """The scales of its stacked experts do not lie as their values do."""
    return (replace(scheme, stacks=False) for scheme in _fp8(section))


def _awq(section: _Settings) -> Iterator[Scheme]:
    section.word(section.spelling("w_bit", "bits"), (4,), 4)
    # Without `zero_point`, AutoRound still stores them, and they are all 8.
    section.word("zero_point", (True, False), True)
    for key in ("version", "format"):
        section.word(key, (None, "gemm"))
    if str(section.get("backend")).lower() == "llm-awq":  # it packs otherwise
        raise section.invalid("backend", "")
    size = section.spelling("q_group_size", "group_size")
    yield Scheme(("awq4",), section.with_defaults({size: 128}).group(size), symmetric=False)


def _gptq(section: _Settings) -> Iterator[Scheme]:
    version = section.word(section.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    for key in ("is_marlin_format", "rotation", "adapter"):
        section.word(key, (None, False))
    section.word("pack_dtype", (None, "int32"))

    def scheme(settings: _Settings, target: str) -> Scheme:
        kind = f"gptq{settings.word('bits', (2, 4, 8))}{version.removeprefix('gptq')}"
        reorders = settings.word("desc_act", (True, False), False)
        return Scheme((kind,), settings.group("group_size"), False, (target,), reorders)

    section = section.with_defaults({"group_size": 128})
    yield scheme(section, "Linear")
    overrides = section.section("dynamic")
    for pattern in (it for it in overrides.values if not it.startswith("-:")):
        settings = overrides.section(pattern).with_defaults({**section.defaults, **section.values})
        yield scheme(settings, f"re:{pattern.removeprefix('+:')}")


def _auto_round(section: _Settings) -> Iterator[Scheme]:
    """It packs as GPTQ or AWQ do, and names the layers that have other settings under `extra_config`."""
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        section.word(key, (None, {}))
    key = section.spelling("packing_format", "backend")  # the second is its older name
    packing = _AUTO_ROUND[section.word(key, tuple(_AUTO_ROUND), "auto")]

    def scheme(settings: _Settings, target: str) -> Iterator[Scheme]:
        if settings.get("bits") not in (16, 32):  # else the layer was left as it is
            settings.word("data_type", ("int", "int_sym", "int_asym"), "int")
            kind = packing.format(settings.word("bits", (4,) if packing == "awq{}" else (2, 4, 8)))
            yield Scheme((kind,), settings.group("group_size"), False, (target,))

    section = section.with_defaults({"group_size": 128})
    yield from scheme(section, "Linear")
    overrides, inherited = section.section("extra_config"), {**section.defaults, **section.values}
    for name in overrides.values:
        target = name if re.fullmatch(r"[\w.]+", name) else f"re:.*(?:{name})"
        yield from scheme(overrides.section(name).with_defaults(inherited), target)


def _modelopt(section: _Settings) -> Iterator[Scheme]:
    nvfp4 = Scheme(("nvfp4_modelopt",), section.group("group_size") if section.has("group_size") else _NV)
    known = {
        **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), nvfp4),
        **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8"), Scheme(("mxfp4",), _MX)),
        "fp8": Scheme(_FLOAT8, _PER_TENSOR),
        "fp8_per_channel_per_token": Scheme(_FLOAT8, _PER_CHANNEL, stacks=False),
        "mxfp8": Scheme(_FLOAT8, _MX),
    }
    algorithm = section.word("quant_algo", (None, "mixed_precision", *known))
    if algorithm == "mixed_precision":
        layers = section.section("quantized_layers")
        named = {layers.section(name).word("quant_algo", tuple(known)) for name in layers.values}
        yield from (known[name] for name in sorted(named))
    elif algorithm:  # without one, only the cache is quantized
        yield known[algorithm]


def _compressed_tensors(section: _Settings) -> Iterator[Scheme]:
    section.word("transform_config", (None, {}))
    if section.get("sparsity_config"):
        section.section("sparsity_config").word("format", (None, "dense"))
    overall_format = section.word("format", (*_FORMATS, "mixed-precision"))
    if not section.get("config_groups"):
        return
    groups = section.section("config_groups")
    for name, value in groups.values.items():
        if not isinstance(value, dict):  # the name of a preset, which only that package knows
            raise groups.invalid(name, "")
        group = groups.section(name)
        if group.get("weights"):
            yield _group_scheme(group, group.word("format", _FORMATS) or overall_format)


def _group_scheme(group: _Settings, layout: str | None) -> Scheme:
    weights = group.section("weights")
    weights.word("dynamic", (None, False))
    block = _block(weights)
    kinds: tuple[str, ...]
    if weights.word("type", ("int", "float"), "int") == "float":
        kinds, zero_points = (
            _FLOAT8 if weights.word("num_bits", (4, 8), 8) == 8 else ("nvfp4", "mxfp4"),
            False,
        )
    elif layout == "pack-quantized":
        kinds = ("int4" if weights.word("num_bits", (4, 8), 8) == 4 else "int8_packed",)
        zero_points = block[0] == 1
    else:  # unpacked, narrower integers are held in int8 too
        weights.word("num_bits", tuple(range(2, 9)), 8)
        kinds, zero_points = ("int8",), True
    by_group = (True, "group", "dynamic") if layout == "pack-quantized" else ()
    reorders = weights.word("actorder", (None, False, "weight", "static", *by_group)) in by_group
    symmetric = weights.word("symmetric", (True, False) if zero_points else (True,), True)
    targets = group.get("targets")
    return Scheme(
        kinds, block, symmetric, tuple(map(str, targets)) if isinstance(targets, list) else (), reorders
    )


def _block(weights: _Settings) -> tuple[int, int]:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.word("strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied):
        case "group" | "tensor_group":
            return 1, weights.read("group_size", _SIZE, "")
        case "block":
            return weights.block("block_structure")
        case strategy:
            return _PER_TENSOR if strategy == "tensor" else _PER_CHANNEL


_METHODS = {
    "fp8": _fp8,
    "mxfp8": lambda _: [Scheme(_FLOAT8, _MX)],
    "fbgemm_fp8": _fbgemm,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    **dict.fromkeys(("auto-round", "auto_round", "intel/auto-round"), _auto_round),
    "mxfp4": lambda _: [Scheme(("mxfp4_blocks",), (32, 1))],
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
}
