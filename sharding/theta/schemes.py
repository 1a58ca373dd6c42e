"""What config.json says about quantization: the schemes in use, or a refusal that names the setting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from sharding.errors import InputError
from sharding.theta.json_fields import Fields
from sharding.theta.json_file import JsonFile

SUPPORTED_HINT = (
    "shardc reads FP8, and compressed-tensors int8 and packed int4; "
    "use such a checkpoint of this model, or the unquantized one"
)

Family = Literal["float8", "int8", "int8_packed", "int4"]

_SIZE = Annotated[int, Meta(gt=0)]
_PER_TENSOR, _PER_CHANNEL = (0, 0), (1, 0)
_FORMATS = (None, "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


@dataclass(frozen=True)
class Scheme:
    family: Family
    block: tuple[int, int]  # as in `Quantization`
    symmetric: bool = True
    targets: tuple[str, ...] = ()  # module names, class names, or `re:` and a pattern


def read_schemes(config: JsonFile) -> tuple[Scheme, ...]:
    """Every scheme that a weight may be stored in; none for an unquantized checkpoint."""
    text_config = config.data.get("text_config")
    for holder in (config.data, text_config if isinstance(text_config, dict) else {}):
        for key in ("quantization_config", "compression_config"):
            if holder.get(key):
                return tuple(_schemes(_Settings(holder, config.position).section(key)))
    return ()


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

    def invalid(self, key: str, expected: str) -> InputError:
        setting = f"`{key}: {self.values[key]!s:.60}`" if key in self.values else f"no `{key}`"
        return InputError(
            f"quantization with {setting} in config.json is not supported",
            at=self.locate(self.path + key) or self.locate(self.path.removesuffix(".")),
            hint=SUPPORTED_HINT,
        )


def _schemes(section: _Settings) -> Iterator[Scheme]:
    if "quant_method" not in section.values:  # older bitsandbytes, and MLX
        for key in ("load_in_4bit", "load_in_8bit", "bits"):
            section.word(key, (None, False))
    if section.word("quant_method", ("fp8", "fbgemm_fp8", "compressed-tensors")) == "compressed-tensors":
        yield from _compressed_tensors(section)
        return
    section.word("expert_dtype", (None, "fp8"))
    block = section.block("weight_block_size") if section.get("weight_block_size") else (128, 128)
    # Writers of FP8 declare only blocks; a scale for the tensor or for each row shows in its shape.
    yield from (Scheme("float8", each) for each in (block, _PER_TENSOR, _PER_CHANNEL))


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
    weights.word("actorder", (None, False, "weight", "static"))
    weights.word("dynamic", (None, False))
    family: Family
    if weights.word("type", ("int", "float"), "int") == "float":
        weights.word("num_bits", (8,), 8)
        family = "float8"
    elif layout == "pack-quantized":
        family = "int4" if weights.word("num_bits", (4, 8), 8) == 4 else "int8_packed"
    else:  # unpacked, narrower integers are held in int8 too
        weights.word("num_bits", tuple(range(2, 9)), 8)
        family = "int8"
    block = _block(weights)
    zero_points = family == "int8" or (family != "float8" and block[0] == 1)
    symmetric = weights.word("symmetric", (True, False) if zero_points else (True,), True)
    targets = group.get("targets")
    return Scheme(family, block, symmetric, tuple(map(str, targets)) if isinstance(targets, list) else ())


def _block(weights: _Settings) -> tuple[int, int]:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.word("strategy", ("tensor", "channel", "group", "block"), implied):
        case "group":
            return 1, weights.read("group_size", _SIZE, "")
        case "block":
            return weights.block("block_structure")
        case strategy:
            return _PER_TENSOR if strategy == "tensor" else _PER_CHANNEL
