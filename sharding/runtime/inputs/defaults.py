"""How a checkpoint wants to generate: its generation_config.json."""

from collections.abc import Mapping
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
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "early_stopping",
)
_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
# What would change transformers' tokens and is not implemented, with the value that does nothing.
_NOT_APPLIED = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
    "token_healing": False,
    "dola_layers": None,
    "force_words_ids": None,
    "diversity_penalty": 0,
    "num_beam_groups": 1,
    "max_time": None,
    # These only matter when sampling.
    "typical_p": 1,
    "eta_cutoff": 0,
    "epsilon_cutoff": 0,
    "top_h": None,
}


class Defaults:
    def __init__(self, files: SideFiles) -> None:
        config = files.json("config.json")
        name, settings = (_FILE, files.json(_FILE)) if files.path(_FILE) else ("config.json", config)
        self._where = f"{files.location}/{name}"
        self._given = {key: value for key, value in settings.items() if value is not None}
        self._config = config
        self.ends = _end_tokens(settings, config, config.get("text_config"))
        self.warnings = [
            f"`{key}` in {self._where} is not applied, so transformers' tokens may differ"
            for key, neutral in _NOT_APPLIED.items()
            if self._given.get(key, neutral) != neutral
        ]

    def setting(self, name: str, kind: Any) -> Any:
        """None if neither this file nor config.json has it."""
        try:
            return msgspec.convert(self._given.get(name, self._config.get(name)), kind | None)
        except msgspec.ValidationError as error:
            raise InputError(f"cannot use `{name}` of {self._where}: {error}", hint="correct it") from None

    def decoder_start(self) -> int:
        for name in ("decoder_start_token_id", "bos_token_id"):
            if (token := self.setting(name, int)) is not None:
                return int(token)
        raise InputError(f"{self._where} has no `decoder_start_token_id`", hint="add the model's own")

    def new_tokens(self, prompt: int) -> int | None:
        """How many it allows after a prompt of this length."""
        new, whole = (self.setting(name, int) for name in ("max_new_tokens", "max_length"))
        return new or (max(1, whole - prompt) if whole else None)

    def greedy(self) -> Sampling:
        return self._converted(self._taken(_ALWAYS))

    def sampled(self) -> Sampling:
        """At temperature 1, unless the checkpoint says otherwise."""
        settings = {"temperature": 1.0, **self._taken(_ALWAYS + _WHEN_SAMPLING)}
        if settings.get("top_k") == -1:
            del settings["top_k"]
        return self._converted(
            settings | ({"temperature": 0} if self._given.get("do_sample") is False else {})
        )

    def _taken(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._given[name] for name in names if name in self._given}

    def _converted(self, settings: dict[str, Any]) -> Sampling:
        try:
            return msgspec.convert(settings, Sampling, strict=False)
        except (msgspec.ValidationError, InputError) as error:
            raise InputError(f"cannot use {self._where}: {error}", hint="correct that setting") from None


def _end_tokens(*places: Any) -> frozenset[int]:
    for settings in places:
        found = settings.get("eos_token_id") if isinstance(settings, Mapping) else None
        if found is not None:
            return frozenset(it for it in (found if isinstance(found, list) else [found]) if type(it) is int)
    return frozenset()
