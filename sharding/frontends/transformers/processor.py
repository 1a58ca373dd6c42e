"""A checkpoint's processor of images or sound, as transformers loads it, but without torchvision.

torchvision must match the build of torch, and a host that only runs bundles has neither.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers

from sharding.errors import InputError
from sharding.frontends.transformers.tokenizer import copied

# By the model's type: the package and the name of its processor.
_PROCESSORS = {
    "llava": ("llava", "LlavaProcessor"),
    "gemma3": ("gemma3", "Gemma3Processor"),
    "mistral3": ("pixtral", "PixtralProcessor"),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], ("qwen3_vl", "Qwen3VLProcessor")),
}


def processor_class(model_type: str) -> Any:
    """Without its part for videos."""
    package, name = _PROCESSORS[model_type]
    folder = f"transformers.models.{package}"
    if package == "pixtral" and not transformers.utils.is_torchvision_available():
        # It imports one function from torchvision's module, which Pillow's has too.
        twin = import_module(f"{folder}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{folder}.image_processing_pixtral", twin)
    kind = getattr(import_module(f"{folder}.processing_{package}"), name)
    parts = [it for it in kind.get_attributes() if "video" not in it]
    return type(name, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def load_processor(files: Mapping[str, Path], location: str, model_type: str) -> Any:
    with copied(files) as folder:
        try:
            if model_type == "whisper":
                return transformers.WhisperFeatureExtractor.from_pretrained(folder)
            return processor_class(model_type).from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each class fails in its own way
            cause = " ".join(str(error).replace(folder, location).split())[:300]
            hint = "write its files beside the weights with the processor's `save_pretrained`"
            raise InputError(
                f"transformers cannot load the processor of {location}: {cause}", hint=hint
            ) from None
