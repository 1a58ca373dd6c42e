"""A checkpoint's processor of images or sound, as transformers loads it, but without torchvision.

torchvision must match the build of torch, and a host that only runs bundles has neither.
"""

import sys
from importlib import import_module
from typing import Any

import transformers

# By the model's type: the package and the name of its processor.
_PROCESSORS = {
    "llava": ("llava", "LlavaProcessor"),
    "gemma3": ("gemma3", "Gemma3Processor"),
    "mistral3": ("pixtral", "PixtralProcessor"),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], ("qwen3_vl", "Qwen3VLProcessor")),
}


def processor_class(model_type: str) -> Any:
    """Without its part for videos."""
    if model_type == "whisper":
        return transformers.WhisperFeatureExtractor
    package, name = _PROCESSORS[model_type]
    folder = f"transformers.models.{package}"
    if package == "pixtral" and not transformers.utils.is_torchvision_available():
        # It imports one function from torchvision's module, which Pillow's has too.
        twin = import_module(f"{folder}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{folder}.image_processing_pixtral", twin)
    kind = getattr(import_module(f"{folder}.processing_{package}"), name)
    parts = [it for it in kind.get_attributes() if "video" not in it]
    return type(name, (kind,), {"get_attributes": classmethod(lambda _: parts)})
