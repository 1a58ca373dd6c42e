"""How a checkpoint wants to generate: its generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from sharding.bundle.side_files import SideFiles
from sharding.errors import InputError
from sharding.runtime.engine.sampling import Sampling

_FILE = "generation_config.json"
_ALWAYS = (
    "repetition_penalty",
    "min_new_tokens",
    "min_length",
    "no_repeat_ngram_size",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
)
_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
# What would change transformers' greedy tokens and is not implemented, with the value that does nothing.
_NOT_APPLIED = {
    "num_beams": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Defaults:
    ends: frozenset[int]  # the tokens that end a text
    greedy: Sampling
    sampled: Sampling  # at temperature 1, unless the checkpoint says otherwise
    warnings: tuple[str, ...]


def read_defaults(files: SideFiles) -> Defaults:
    config = files.json("config.json")
    name, settings = (_FILE, files.json(_FILE)) if files.path(_FILE) else ("config.json", config)
    where = f"{files.location}/{name}"
    given = {key: value for key, value in settings.items() if value is not None}
    if given.get("top_k") == -1:
        del given["top_k"]
    if given.get("do_sample") is False:
        given["temperature"] = 0

    def sampling(names: tuple[str, ...], **base: float) -> Sampling:
        try:
            return msgspec.convert(base | {key: given[key] for key in names if key in given}, Sampling)
        except (msgspec.ValidationError, InputError) as error:
            raise InputError(f"cannot use {where}: {error}", hint="correct that setting") from None

    ignored = [key for key, neutral in _NOT_APPLIED.items() if given.get(key, neutral) != neutral]
    return Defaults(
        _end_tokens(settings, config, config.get("text_config")),
        sampling(_ALWAYS),
        sampling(_ALWAYS + _WHEN_SAMPLING, temperature=1.0),
        tuple(f"`{key}` in {where} is not applied, so transformers' tokens may differ" for key in ignored),
    )


def _end_tokens(*places: Any) -> frozenset[int]:
    for settings in places:
        found = settings.get("eos_token_id") if isinstance(settings, Mapping) else None
        if found is not None:
            return frozenset(it for it in (found if isinstance(found, list) else [found]) if type(it) is int)
    return frozenset()
