"""How a model that has `forward` is called: its inputs, and the results that it names."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharding.config.types import InputSpec
from sharding.errors import InputError
from sharding.frontends.decoders import UNLIMITED
from sharding.frontends.pooling import ALL_LAYERS, with_embeddings
from sharding.frontends.sentence_modules import read_embedder
from sharding.frontends.transformers.loading import PREPROCESSOR
from sharding.frontends.transformers.loading.building import repeated_layers
from sharding.theta import Theta
from sharding.trace.replacing import replaced
from sharding.trace.torch_private import CALL
from sharding.trace.tracer import Traceable

TEXT_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
USUAL_SAMPLES = 30 * 16_000  # of sound
# These look a token's type up among the words, so a type of 0 is not the same as none.
_TYPES_ARE_WORDS = (
    "codegen",
    "ctrl",
    "flaubert",
    "gpt2",
    "gpt_bigcode",
    "gpt_neo",
    "gptj",
    "openai-gpt",
    "xlm",
)
_MOST_SAMPLES = 2**26
_USUAL_IMAGE = (224, 224)
_RESULTS = ("logits", "pooler_output", "embeds", "embeddings", "pred_boxes")  # how their names end


def traceable_encoder(model: Any, theta: Theta) -> Traceable:
    if (
        hasattr(model, "pooler")
        and not any("pooler." in key for key in theta)
        and list(model.pooler.parameters() if model.pooler else ())
    ):
        model.pooler = None

    embedder = read_embedder(theta.checkpoint) if model.main_input_name == "input_ids" else None
    layers = repeated_layers(model)

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        inner: list[Any] = []
        with (
            model.base_model.register_forward_hook(lambda _, __, result: inner.append(result)),
            _inputs_recorded(layers if embedder and embedder.reads_all_layers else []) as layer_inputs,
        ):
            outer = model(
                **{name: it if it.is_floating_point() else it.long() for name, it in given.items()},
                return_dict=True,
            )
        hidden = getattr(inner[-1] if inner else outer, "last_hidden_state", None)
        results = {"last_hidden_state": hidden} | {
            name: it for name, it in outer.items() if name.endswith(_RESULTS)
        }
        if layer_inputs and hidden is not None:
            results[ALL_LAYERS] = torch.stack([*layer_inputs, hidden], 2)
        return {name: it.float() for name, it in results.items() if isinstance(it, Tensor)}

    limits = {"batch": UNLIMITED, "context": max_context(model) or UNLIMITED}
    traceable = Traceable(model, layers, _inputs(model, theta), limits, call)
    return with_embeddings(traceable, embedder) if embedder else traceable


@contextmanager
def _inputs_recorded(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """The hidden state that goes into each layer. A hook would run inside the layer's own trace."""
    inputs: list[Tensor] = []

    def recording(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs.append(args[0] if args else kwargs["hidden_states"])
        return call(*args, **kwargs)

    with ExitStack() as changes:
        for layer in set(layers):
            changes.enter_context(replaced(layer, CALL, partial(recording, getattr(layer, CALL))))
        yield inputs


def max_context(model: Any) -> int | None:
    if model.main_input_name == "input_values":
        return _MOST_SAMPLES
    config = model.config.get_text_config()
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from after the padding token's number.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx:
            return module.num_embeddings - module.padding_idx - 1
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limit = next(filter(None, (getattr(config, name, None) for name in names)), None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _inputs(model: Any, theta: Theta) -> tuple[InputSpec, ...]:
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        taken = set(inspect.signature(model.forward).parameters)
        if config.model_type in _TYPES_ARE_WORDS:
            taken.discard("token_type_ids")
        return tuple(
            InputSpec(name, ("batch", "context"), "int32") for name in (main, *TEXT_DEFAULTS) if name in taken
        )
    if main == "pixel_values" and hasattr(config, "num_channels"):
        return (InputSpec(main, ("batch", config.num_channels, *_image_size(config, theta)), "float32"),)
    if main == "input_values" and hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        return (InputSpec(main, ("batch", config.max_length, config.num_mel_bins), "float32"),)
    if main == "input_values":
        return (InputSpec(main, ("batch", "context"), "float32"),)
    raise InputError(
        f"{type(model).__name__} takes `{main}`, whose shape shardc does not know",
        hint="bring your own module with `model.factory`",
    )


def _image_size(config: Any, theta: Theta) -> tuple[int, int]:
    """What the checkpoint's preprocessor makes of an image, or else what the model was built for."""
    settings = theta.checkpoint.settings_in(PREPROCESSOR) if "image_size" in theta.config else None
    settings = settings if isinstance(settings, dict) else {}
    made = settings.get("crop_size" if settings.get("do_center_crop") else "size")
    for size in (made, getattr(config, "image_size", None)):
        match size:
            case int():
                return size, size
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return height, width
    return _USUAL_IMAGE
