"""What config.json says about quantization: the schemes in use, or a refusal that names the setting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sharding.errors import InputError
from sharding.theta.json_file import JsonFile

SUPPORTED_HINT = (
    "shardc reads FP8, and compressed-tensors int8 and packed int4; "
    "use such a checkpoint of this model, or the unquantized one"
)

Family = Literal["float8", "int8", "int8_packed", "int4"]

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
                return tuple(_schemes(_Section(config, key, holder[key])))
    return ()


class _Section:
    """An object in config.json that knows its place there."""

    def __init__(self, file: JsonFile, path: str, data: Any) -> None:
        if not isinstance(data, dict):
            raise InputError(f"`{path}` in {file.where} must be a JSON object", at=file.position(path))
        self._file, self._path = file, path
        self.data: dict[str, Any] = data

    def child(self, key: str) -> "_Section":
        return _Section(self._file, f"{self._path}.{key}", self.data.get(key))

    def word(self, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = default if self.data.get(key) is None else self.data[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(key)
        return value

    def block(self, key: str, value: Any) -> tuple[int, int]:
        if isinstance(value, str):  # older compressed-tensors wrote "128x128"
            value = [int(size) if size.isdecimal() and len(size) < 10 else None for size in value.split("x")]
        if not (isinstance(value, list) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)):
            raise self.refusal(key)
        return value[0], value[1]

    def refusal(self, key: str) -> InputError:
        setting = f"`{key}: {self.data[key]!s:.60}`" if key in self.data else f"no `{key}`"
        return InputError(
            f"quantization with {setting} in {self._file.where} is not supported",
            at=self._file.position(f"{self._path}.{key}") or self._file.position(self._path),
            hint=SUPPORTED_HINT,
        )


def _schemes(section: _Section) -> Iterator[Scheme]:
    if "quant_method" not in section.data:  # older bitsandbytes, and MLX
        for key in ("load_in_4bit", "load_in_8bit", "bits"):
            section.word(key, (None, False))
    if section.word("quant_method", ("fp8", "fbgemm_fp8", "compressed-tensors")) == "compressed-tensors":
        yield from _compressed_tensors(section)
        return
    section.word("expert_dtype", (None, "fp8"))
    block = section.block("weight_block_size", section.data.get("weight_block_size") or [128, 128])
    # Writers of FP8 declare only blocks; a scale for the tensor or for each row shows in its shape.
    yield from (Scheme("float8", each) for each in (block, _PER_TENSOR, _PER_CHANNEL))


def _compressed_tensors(section: _Section) -> Iterator[Scheme]:
    section.word("transform_config", (None, {}))
    if section.data.get("sparsity_config"):
        section.child("sparsity_config").word("format", (None, "dense"))
    overall_format = section.word("format", (*_FORMATS, "mixed-precision"))
    if not section.data.get("config_groups"):
        return
    groups = section.child("config_groups")
    for name, value in groups.data.items():
        if not isinstance(value, dict):  # the name of a preset, which only that package knows
            raise groups.refusal(name)
        group = groups.child(name)
        if group.data.get("weights"):
            yield _group_scheme(group, group.word("format", _FORMATS) or overall_format)


def _group_scheme(group: _Section, layout: str | None) -> Scheme:
    weights = group.child("weights")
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
    targets = group.data.get("targets")
    return Scheme(family, block, symmetric, tuple(map(str, targets)) if isinstance(targets, list) else ())


def _block(weights: _Section) -> tuple[int, int]:
    size = weights.data.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.word("strategy", ("tensor", "channel", "group", "block"), implied):
        case "group":
            return weights.block("group_size", [1, size])
        case "block":
            return weights.block("block_structure", weights.data.get("block_structure"))
        case strategy:
            return _PER_TENSOR if strategy == "tensor" else _PER_CHANNEL
