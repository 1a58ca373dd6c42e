"""A checkpoint's processor of images or sound, as transformers loads it, but without torchvision.

torchvision must match the build of torch, and a host that only runs bundles has neither.
"""

import sys
from importlib import import_module
from typing import Any

import transformers

from sharding.frontends.transformers.pillow_processors import KimiImages, Llama4Images

# By the model's type: the package and the name of its processor.
_PROCESSORS = {
    "llava": ("llava", "LlavaProcessor"),
    "gemma3": ("gemma3", "Gemma3Processor"),
    "mistral3": ("pixtral", "PixtralProcessor"),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"],
        ("qwen3_vl", "Qwen3VLProcessor"),
    ),
    **dict.fromkeys(["glm4v", "glm4v_moe"], ("glm4v", "Glm4vProcessor")),
    "glm46v": ("glm46v", "Glm46VProcessor"),
    "glm5_next": ("glm5_next", "Glm5NextProcessor"),
    "gemma4": ("gemma4", "Gemma4Processor"),
    "llama4": ("llama4", "Llama4Processor"),
    "kimi_k25": ("kimi_k25", "Kimi_K25Processor"),
}
_OWN_IMAGE_PROCESSORS: dict[str, Any] = {"llama4": Llama4Images, "kimi_k25": KimiImages}
_LEFT_OUT = ("video_processor", "feature_extractor")


class _OfImages(transformers.ProcessorMixin):  # type: ignore[misc]
    """It comes after a processor's own class, whose parts for videos and sound it drops."""

    def __init__(self, *parts: Any, **named: Any) -> None:
        super().__init__(*parts, **{name: it for name, it in named.items() if name not in _LEFT_OUT})

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **options: Any) -> Any:
        return super().from_dict(processor_dict | dict.fromkeys(_LEFT_OUT), **options)


def processor_class(model_type: str) -> Any:
    if model_type == "whisper":
        return transformers.WhisperFeatureExtractor
    package, name = _PROCESSORS[model_type]
    folder = f"transformers.models.{package}"
    if package == "pixtral" and not transformers.utils.is_torchvision_available():
        # It imports one function from torchvision's module, which Pillow's has too.
        twin = import_module(f"{folder}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{folder}.image_processing_pixtral", twin)
    return type(name, (getattr(import_module(f"{folder}.processing_{package}"), name), _OfImages), {})


def processor_in(folder: str, model_type: str) -> Any:
    own = _OWN_IMAGE_PROCESSORS.get(model_type)
    parts = {"image_processor": own.from_pretrained(folder)} if own else {}
    return processor_class(model_type).from_pretrained(folder, trust_remote_code=False, **parts)
