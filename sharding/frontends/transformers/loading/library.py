"""Everything that shardc uses of transformers beyond its documented API. A new release is checked against it.

The names of single models' classes and methods are in `quirks.py`.
"""

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import masking_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_layers import MtpModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto import modeling_auto
from transformers.vision_utils import _interpolation_axis_taps_weights as interpolation_taps

from sharding.trace.replacing import replaced

__all__ = ["ALL_EXPERTS_FUNCTIONS", "ROPE_INIT_FUNCTIONS", "interpolation_taps"]

TRANSLATING_CLASSES = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
IMAGE_TEXT_CLASSES = {
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
GENERATING_CLASSES = frozenset(
    {
        *TRANSLATING_CLASSES.values(),
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values(),
    }
)
CAUSAL_TYPES = tuple(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TEXT_TYPES = tuple(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")


def build_on_meta(kind: Any, config: Any) -> Any:
    """With eager attention. Buffers that no checkpoint holds get their values, as on loading."""
    make = kind._from_config if issubclass(kind, nn.Module) else kind.from_config
    with torch.device("meta"):
        model = make(config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device="cpu"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # as a loaded one is; even drawing on the meta device takes time
    model.initialize_weights()
    return model.eval()


def use_implementation(model: nn.Module, name: str, *, for_attention: bool) -> None:
    """Also where a class does not declare that it takes another."""
    configs: dict[int, Any] = {id(it.config): it.config for it in model.modules() if hasattr(it, "config")}
    for config in configs.values():
        config._experts_implementation_internal = name
        if for_attention:
            config._attn_implementation_internal = name


def share_kernel_wrappers(model: nn.Module) -> None:
    """Each module gets wrappers of its own, for kernels from the hub. They would tell equal layers apart."""
    first: dict[type, object] = {}
    for wrappers in (vars(it).get("_kernel_funcs", {}) for it in model.modules()):
        wrappers.update({name: first.setdefault(type(it), it) for name, it in wrappers.items()})


def gated(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
    return result


def normed(experts: Any, results: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = experts._apply_post_expert_norm(results.flatten(0, 1), chosen.flatten())
    return result.view(results.shape)


def renamed_keys(
    model: Any, keys: Iterable[str], mapping: Sequence[Any] = ()
) -> Iterator[tuple[str, str, Any, int]]:
    """Each stored key that the model takes: its name there, its converter, and its place in that."""
    mapping, wanted, prefix = (
        mapping or get_model_conversion_mapping(model),
        model.state_dict(),
        model.base_model_prefix,
    )
    renamings = [it for it in mapping if isinstance(it, WeightRenaming)]
    converters = [it for it in mapping if isinstance(it, WeightConverter)]
    converter_of = {pattern: it for it in converters for pattern in it.source_patterns}

    def renamed(key: str) -> tuple[str, Any]:
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        return name, pattern

    for own in _by_expert(keys):
        # Experts that are stacked all get one name, and asking for each of 50,000 would take a second.
        first = renamed(own[0])
        are_stacked = not own[1:] or renamed(own[-1]) == first
        for key in own:
            name, pattern = first if are_stacked else renamed(key)
            if name in wanted:
                converter = converter_of.get(pattern)
                yield key, name, converter, converter.source_patterns.index(pattern) if converter else 0


def _by_expert(keys: Iterable[str]) -> list[list[str]]:
    """Those that differ only in an expert's number go together. All are in natural order."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in keys:
        groups[tuple(_EXPERT_NUMBER.split(key, 1))].append(key)
    by_number = (sorted(sorted(own), key=len) for own in groups.values())
    return sorted(by_number, key=lambda own: dot_natural_key(own[0]))


def prediction_keys(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of a first prediction layer, if one is stored, with any that it shares with the model."""
    after_the_last = rf"(^|\.)layers\.{model.config.get_text_config().num_hidden_layers}\."
    own = [key for key in keys if re.search(rf"{after_the_last}|(^|\.)mtp[._]", key)]
    shared = getattr(model, "_keys_shared_with_mtp", ())
    return own and own + [key for key in keys if any(re.search(it, key) for it in shared)]


def build_prediction_on_meta(model: Any) -> Any:
    """Where the config does not describe the layer, as Qwen's does not, it is like the model's last."""
    config = model.config.get_text_config()
    config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or 1
    for name in ("layer_types", "mlp_layer_types"):
        if getattr(config, name, None) and not getattr(config, f"mtp_{name}", None):
            setattr(config, f"mtp_{name}", getattr(config, name)[-1:] * config.num_mtp_layers)
    with torch.device("meta"):
        return MtpModel(model, 1).eval()


def predicted_logits(prediction: Any, hidden: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = prediction._project_to_logits(hidden)
    return logits


def ignores(model: Any, key: str) -> bool:
    """Whether the model expects checkpoints to have this key, and has no use for it."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def mask_parts(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins with `and`: who made each, and from what."""
    maker, captured = (
        function.__qualname__.partition(".")[0],
        dict(inspect.getclosurevars(function).nonlocals),
    )
    parts = captured.get("mask_functions", ())
    # This overlay joins the tokens of an image or a sound, which transformers is never told of.
    others = [it for it in parts if not it.__qualname__.startswith("blockwise_overlay.")]
    if maker == "and_masks" or (maker == "or_masks" and len(others) == 1):
        for part in parts if maker == "and_masks" else others:
            yield from mask_parts(part)
    else:
        yield maker, captured


@contextmanager
def functions_replaced(model: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Stand these in for the functions of their names in the model's files."""
    files = {sys.modules[kind.__module__] for it in model.modules() for kind in type(it).__mro__}
    with ExitStack() as changes:
        # Positions that do not start at 0 are no sign of several texts in one row.
        changes.enter_context(replaced(masking_utils, "find_packed_sequence_indices", lambda *_, **__: None))
        for file in (it for it in files if it.__name__.startswith("transformers.models.")):
            for name in functions.keys() & vars(file).keys():
                changes.enter_context(replaced(file, name, functions[name]))
        yield
