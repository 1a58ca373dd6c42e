"""The settings of a sentence-transformers folder that decide how a text becomes tokens."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from sharding.bundle.side_files import PROMPTS_FILE, TRANSFORMER_FILES

ReadJson = Callable[[str], Any]  # gives nothing for a file that is not there
Length = Annotated[int, msgspec.Meta(ge=1)]

# What each group of options may hold. Anything else might change the vectors.
_TOKENIZER_OPTIONS = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "model_max_length"),
    *("pad_token", "padding_side", "strip_accents", "truncation_side", "use_fast"),
}
_MODEL_OPTIONS = {"attn_implementation", "device_map", "dtype", "torch_dtype", "use_safetensors"}
_CONFIG_OPTIONS = {"output_hidden_states", "use_cache"}
_CALL_OPTIONS = {
    *("add_special_tokens", "max_length", "truncation"),
    *("pad_to_multiple_of", "padding", "padding_side", "return_tensors"),
}


class NotImplementedSetting(Exception):
    """A folder asks for something that shardc cannot compute. The message names it."""


class _Modality(msgspec.Struct):
    method: str = "forward"
    method_output_name: Any = "last_hidden_state"


class _Transformer(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    max_seq_length: Length | None = None
    do_lower_case: bool = False
    tokenizer_name_or_path: str | None = None
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None
    processor_kwargs: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}


class _Model(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Length | None = None


class TextSettings(msgspec.Struct, frozen=True):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    max_length: int | None = None  # if None, the tokenizer's or the model's
    truncates: bool = False
    lowers_case: bool = False
    adds_special_tokens: bool = True
    tokenizer_options: dict[str, Any] = {}
    template_options: dict[str, Any] | None = None  # if a text goes through the chat template
    truncate_dim: int | None = None
    keeps_hidden_states: bool | None = None  # if None, config.json decides


def read_text_settings(read: ReadJson) -> TextSettings:
    """Raises `msgspec.ValidationError` for a damaged file."""
    model = msgspec.convert(read(PROMPTS_FILE) or {}, _Model)
    found = msgspec.convert(next(filter(None, map(read, TRANSFORMER_FILES)), {}), dict[str, Any])
    older = {
        "tokenizer_args": "processor_kwargs",
        "model_args": "model_kwargs",
        "config_args": "config_kwargs",
    }
    transformer = msgspec.convert(found | {older[it]: found[it] for it in older if it in found}, _Transformer)
    processing = transformer.processing_kwargs or {}
    call = processing.get("text", {}) | processing.get("common", {})
    _check_implemented(model, transformer, call)
    template = processing.get("chat_template", {}) if "message" in transformer.modality_config else None
    call |= template or {}
    options = {name: it for name, it in transformer.processor_kwargs.items() if name in _TOKENIZER_OPTIONS}
    length = call.get("max_length") or options.get("model_max_length") or transformer.max_seq_length
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise msgspec.ValidationError(f"the default prompt `{model.default_prompt_name}` is not in `prompts`")
    return TextSettings(
        prompts,
        model.default_prompt_name,
        max_length=msgspec.convert(length, Length | None),
        truncates=call.get("truncation", True) not in (False, "do_not_truncate"),
        lowers_case=transformer.do_lower_case,
        adds_special_tokens=bool(call.get("add_special_tokens", True)),
        tokenizer_options=options,
        template_options=template,
        truncate_dim=model.truncate_dim,
        keeps_hidden_states=transformer.config_kwargs.get("output_hidden_states"),
    )


def _check_implemented(model: _Model, transformer: _Transformer, call: dict[str, Any]) -> None:
    if model.model_type != "SentenceTransformer":
        raise NotImplementedSetting(f"a {model.model_type} is not implemented")
    if transformer.transformer_task != "feature-extraction":
        raise NotImplementedSetting(f"the task `{transformer.transformer_task}` is not implemented")
    if transformer.tokenizer_name_or_path:
        raise NotImplementedSetting("`tokenizer_name_or_path` is not implemented")
    modalities = transformer.modality_config
    if modalities and modalities.get("message", modalities.get("text")) != _Modality():
        raise NotImplementedSetting("`modality_config` takes something else than a text's last hidden state")
    for given, known in (
        (transformer.processor_kwargs, _TOKENIZER_OPTIONS),
        (transformer.model_kwargs, _MODEL_OPTIONS),
        (transformer.config_kwargs, _CONFIG_OPTIONS),
        (call, _CALL_OPTIONS),
    ):
        if unknown := given.keys() - known - {"trust_remote_code"}:
            raise NotImplementedSetting(f"the transformer's option `{min(unknown)}` is not implemented")
