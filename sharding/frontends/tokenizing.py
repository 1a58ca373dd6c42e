"""transformers' tokenizers and processors, loaded from a checkpoint's side files. They need no torch."""

import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from sharding.errors import InputError
from sharding.theta.layout import Array

GIVE_IDS = "give ids with --tokens"


def import_transformers_without_torch() -> None:
    """For a process that only runs bundles. transformers then never imports torch, which saves seconds.

    It looks for torch once, as it is imported. torch itself stays available.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that it found no torch
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
    _import_index_of_models()


def _import_index_of_models() -> None:
    """transformers would scan its models' files a second time, as it spells their folder in two ways."""
    utilities: Any = import_module("transformers.utils.import_utils")
    cached_scan, folder = utilities.create_import_structure_from_path, Path(utilities.__file__).parents[1]
    index = cached_scan(folder / "models")
    utilities.create_import_structure_from_path = lambda _: index
    try:
        import_module("transformers.models")
    finally:
        utilities.create_import_structure_from_path = cached_scan


def load_tokenizer(files: Mapping[str, Path], location: str, **options: Any) -> Any:
    import transformers

    def load(folder: str) -> Any:
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        except Exception:
            if "tokenizer.json" not in files:
                raise
        # The settings name no class, or the checkpoint's own code, which is never run.
        return transformers.TokenizersBackend.from_pretrained(folder, **options)

    return _load_from_copies(load, files, location, "tokenizer", GIVE_IDS)


def load_processor(files: Mapping[str, Path], location: str, model_type: str) -> Any:
    """The processor of images, or the feature extractor of sound."""
    from sharding.frontends.transformers.processor import processor_in

    hint = "write its files beside the weights with the processor's `save_pretrained`"
    return _load_from_copies(lambda it: processor_in(it, model_type), files, location, "processor", hint)


def template_variables(template: str) -> frozenset[str]:
    """The names that a chat template reads."""
    from transformers.utils.chat_template_utils import _get_template_variables

    return frozenset(_get_template_variables(template))


def tidies_text(tokenizer: Any) -> bool:
    """Whether decoding may change text that came before, as when it drops the space before a comma."""
    from transformers import TokenizersBackend

    kind = type(tokenizer)
    if kind.decode is not TokenizersBackend.decode or kind._decode is not TokenizersBackend._decode:
        return True
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    return bool(tokenizer.clean_up_tokenization_spaces and (insists or not is_bpe))


def log_mel_frames(extractor: Any, signal: Array) -> Array:
    """[mel bins, frames] as Whisper's extractor makes them, before it pads, clips or scales."""
    from transformers.audio_utils import spectrogram, window_function

    frames: Array = spectrogram(
        signal,
        window_function(extractor.n_fft, "hann"),
        extractor.n_fft,
        extractor.hop_length,
        power=2.0,
        center=False,
        dither=extractor.dither,
        mel_filters=extractor.mel_filters,
        log_mel="log10",
    )
    return frames


def language_codes() -> Mapping[str, str]:
    """Whisper's, by the languages' English names."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return dict(TO_LANGUAGE_CODE)


def _load_from_copies(
    load: Callable[[str], Any], files: Mapping[str, Path], location: str, what: str, hint: str
) -> Any:
    """The folder has these files alone, so that transformers finds no code."""
    from sharding.frontends.transformers.loading.settings import quieten

    quieten()
    with tempfile.TemporaryDirectory(prefix="shardc-") as folder:
        for name, path in files.items():
            shutil.copyfile(path, Path(folder, name))
        collects = gc.isenabled()
        gc.disable()  # a vocabulary is read into a million small objects, none of which is garbage
        try:
            return load(folder)
        except Exception as error:  # each class fails in its own way
            cause = " ".join(str(error).replace(folder, location).split())[:300]
            message = f"transformers cannot load the {what} of {location}: {cause}"
            raise InputError(message, hint=hint) from None
        finally:
            if collects:
                gc.enable()
