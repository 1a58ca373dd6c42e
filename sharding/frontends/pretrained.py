"""A checkpoint as transformers loads it: a reference that shares no code with shardc's."""

from typing import Any

import torch
from torch import Tensor, nn

from sharding.errors import InputError, ShardcError
from sharding.frontends.protocol import Reference
from sharding.ir.outline import Outline
from sharding.theta import Theta
from sharding.theta.checkpoint import HUB_PREFIX
from sharding.trace.tracer import Subject


def pretrained_reference(theta: Theta, outline: Outline) -> Reference:
    model, layers = _load(theta, outline)

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        if outline.kind == "forward":
            return {
                "last_hidden_state": model(
                    **{name: it.long() for name, it in given.items()}
                ).last_hidden_state
            }
        logits = model(input_ids=given["tokens"].long(), use_cache=False).logits
        return {"logits": logits[torch.arange(len(logits)), given["count"] - 1]}

    return Reference(Subject(model, layers, (), {}, call), {})


def _load(theta: Theta, outline: Outline) -> tuple[nn.Module, list[nn.Module]]:
    """The whole model in float32, and its layers."""
    try:
        import transformers
    except ImportError:
        hint = "install shardc with its extra, `[transformers]`, or leave --reference out"
        raise InputError("--reference transformers needs the transformers package", hint=hint) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    location = theta.checkpoint.location
    if location.startswith(HUB_PREFIX):
        name, _, revision = location.removeprefix(HUB_PREFIX).partition("@")
    else:
        config = theta.checkpoint.file("config.json")
        assert config
        name, revision = str(config.parent), "main"
    loader = transformers.AutoModelForCausalLM if outline.kind == "decoder" else transformers.AutoModel
    # Only the eager attention applies soft caps.
    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    try:
        model = loader.from_pretrained(
            name, revision=revision, dtype=torch.float32, use_safetensors=True, **options
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ShardcError(
            f"transformers cannot load {location}: {cause}", hint="leave --reference out"
        ) from None
    lists = (
        it for path, it in model.named_modules() if isinstance(it, nn.ModuleList) and "vision" not in path
    )
    return model.eval(), list(next(layers for layers in lists if len(layers) == outline.layers))
