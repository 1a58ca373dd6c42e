"""A LoRA adapter as PEFT saves it: its settings, and its tensors by the module that they belong to."""

import hashlib
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from sharding.errors import InputError
from sharding.theta.casting import FLOATS
from sharding.theta.checkpoint import MAX_CONFIG_BYTES, open_source
from sharding.theta.dense import Tensor
from sharding.theta.json_fields import Fields
from sharding.theta.json_file import read_json_file

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_HINT = "merge it with PEFT's `merge_and_unload`, and give the result as the weights"

# What PEFT assumes for a setting that is left out.
_DEFAULTS = {"r": 8, "lora_alpha": 8, "init_lora_weights": True}
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Any other setting of this form turns on a variant that is no sum of the base and two matrices.
_VARIANT = re.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication")
_HARMLESS = re.compile(r"use_(dora|rslora)|(eva|corda|astra|loftq|lora_ga|runtime)_config")
_ROLES = {
    r"lora_A(\.\w+)?\.weight": "down",
    r"lora_B(\.\w+)?\.weight": "up",
    r"lora_B(\.\w+)?\.bias": "bias",
    r"lora_embedding_A(\.\w+)?": "table_down",
    r"lora_embedding_B(\.\w+)?": "table_up",
    r"lora_magnitude_vector(\.\w+){0,2}": "magnitude",
    r"(token_adapter\.)?trainable_tokens_delta(\.\w+)?": "tokens",
}
_WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter|_checkpoint_wrapped_module|modules_to_save(\.default)?)(?=\.)"
)


class Settings(Fields):
    def error(self, key: str, problem: str, hint: str | None = None) -> InputError:
        at = self.locate(self.path + key)
        hint = hint or "restore the file that PEFT saved"
        return InputError(f"`{self.path}{key}` in {SETTINGS} {problem}", at=at, hint=hint)

    def is_on(self, key: str) -> bool:
        return self.has(key) and self.flag(key)

    def for_module(self, patterns: str, default: str, name: str) -> float:
        """As in PEFT, the first pattern that matches the end of the name decides."""
        section = self.section(patterns)
        for pattern in section.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return section.number(pattern, allow_zero=True)
            except re.error as error:
                raise section.error(pattern, f"is not a pattern: {error}") from None
        return self.number(default, allow_zero=True)


@dataclass
class Module:
    """The adapter's tensors for one module, or for one parameter that PEFT has wrapped."""

    path: str
    depth: int  # how many wrappers of other parameters lie around it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by role


class Adapter:
    """Opening one reads its settings and its header."""

    def __init__(self, location: str | Path) -> None:
        self._source, entry = open_source(location)
        self._name = entry if entry and entry != SETTINGS else WEIGHTS
        folder = self._source.location
        self.location = folder if self._name == WEIGHTS else f"{folder}/{self._name}"
        if (path := self._source.file(SETTINGS)) is None:
            hint = "give the folder that PEFT's `save_pretrained` wrote; a whole model goes in `weights`"
            raise InputError(f"{self.location} is not an adapter: it has no {SETTINGS}", hint=hint)
        file = read_json_file(path, f"{folder}/{SETTINGS}", MAX_CONFIG_BYTES)
        self.settings = Settings(file.data, file.position, _DEFAULTS)
        _check_variant(self.settings)
        if not self._source.has(self._name):
            hint = "save it with PEFT's `save_pretrained(..., safe_serialization=True)`"
            raise InputError(f"the adapter {self.location} has no {self._name}", hint=hint)
        ((self.file, self.storages),) = self._source.headers([self._name])
        if not self.storages:
            hint = "it was saved before its shards were gathered, as can happen under DeepSpeed or FSDP"
            raise InputError(f"the adapter {self.location} holds no tensors", hint=hint)
        self.modules: dict[tuple[str, int], Module] = {}
        self.saved: dict[str, list[Tensor]] = defaultdict(list)  # whole weights, by name
        for storage in self.storages:
            self._file_away(Tensor.whole(storage))

    def _file_away(self, tensor: Tensor) -> None:
        if tensor.dtype.name not in FLOATS and ".lora_" in tensor.name:
            raise self.refusal(tensor, f"is {tensor.dtype}, not one of {', '.join(FLOATS)}")
        name = tensor.name.removeprefix("base_model.model.")
        for ending, role in _ROLES.items():
            if found := re.fullmatch(rf"(.+?)\.(?:{ending})", name):
                path, depth = _WRAPPERS.sub("", f"{found[1]}.")[:-1], found[1].count(".base_layer")
                module = self.modules.setdefault((path, depth), Module(path, depth))
                if (other := module.tensors.setdefault(role, tensor)) is not tensor:
                    raise self.refusal(tensor, f"and `{other.name}` are two tensors for one weight")
                return
        self.saved[_WRAPPERS.sub("", name)].append(tensor)

    def scaling(self, name: str, rank: int, down: Tensor) -> float:
        declared = self.settings.for_module("rank_pattern", "r", name)
        if declared != rank or not rank:
            raise self.refusal(down, f"has rank {rank}, but {SETTINGS} gives it {declared:g}")
        alpha = self.settings.for_module("alpha_pattern", "lora_alpha", name)
        return alpha / (math.sqrt(rank) if self.settings.is_on("use_rslora") else rank)

    def copies(self, name: str) -> bool:
        """Whether `modules_to_save` gave this weight's module a copy of its own, which ends any tie."""
        listed = self.settings.read("modules_to_save", list[str] | None, "a list of names") or ()
        return any(f"{module}." in name for module in listed)

    @property
    def swaps_experts(self) -> bool:
        """Before 0.19, PEFT took every stack of experts for [experts, inputs, outputs]."""
        version = re.match(r"(\d{1,9})\.(\d{1,9})", str(self.settings.get("peft_version")))
        return version is None or (int(version[1]), int(version[2])) < (0, 19)

    def refusal(self, tensor: Tensor, fact: str, hint: str | None = None) -> InputError:
        return InputError(
            f"the adapter {self.location} cannot be applied: `{tensor.name}` {fact}",
            hint=hint or "check that it was trained on this model, and that its two files belong together",
        )

    def fetch(self) -> Path:
        path = self._source.file(self._name)
        assert path
        return path

    @property
    def scaling_settings(self) -> list[object]:
        """Those that change the result and do not show in the header."""
        keys = ("lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices")
        return [self.settings.get(key) for key in keys]

    @cached_property
    def digest(self) -> str:
        """Of its tensors and of the settings that scale them. It downloads the adapter."""
        with self.fetch().open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr(self.scaling_settings).encode())
        return digest.hexdigest()

    def is_untrained(self) -> bool:
        """PEFT starts one factor of each pair at zero."""
        self.fetch()
        pairs = (module.tensors.values() for module in self.modules.values())
        return not self.saved and not any(
            all(it.read().any() for it in own) or len(own) != 2 for own in pairs
        )


def _check_variant(settings: Settings) -> None:
    if str(settings.get("peft_type")).upper() != "LORA":
        raise settings.unsupported("peft_type", f"only LoRA is applied; {MERGE_HINT}")
    start = settings.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _LEAVE_THE_BASE:
        raise settings.error(
            "init_lora_weights",
            f"is `{start!s:.40}`, which changes the base model's own weights",
            f"save it as a plain LoRA with `path_initial_model_for_weight_conversion`, or {MERGE_HINT}",
        )
    for key, value in settings.values.items():
        if value and _VARIANT.fullmatch(key) and not _HARMLESS.fullmatch(key):
            raise settings.unsupported(key, f"if PEFT can, {MERGE_HINT}")
