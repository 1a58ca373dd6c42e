"""sentence-transformers' modules in torch: from a transformer's hidden states to one embedding."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharding.config.types import InputSpec
from sharding.errors import InputError
from sharding.frontends.sentence_modules import (
    EMBEDDINGS,
    PROMPT_MASK,
    RESTORE,
    SENTENCE,
    TOKENS,
    Dense,
    Embedder,
    LayerNorm,
    Module,
    Normalize,
    Pooling,
    WeightedLayerPooling,
)
from sharding.trace.tracer import Traceable

ALL_LAYERS = "hidden_states"  # [batch, context, layers + 1, width], if the embedder reads them


def attach_modules(model: nn.Module, embedder: Embedder) -> None:
    """Give the model their weights, on `meta` and under the checkpoint's keys."""
    for key, shape in embedder.shapes.items():
        *path, leaf = key.split(".")
        holder = model
        for name in path:
            if not hasattr(holder, name):
                holder.add_module(name, nn.Module())
            holder = holder.get_submodule(name)
        holder.register_parameter(leaf, nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))


def with_embeddings(traceable: Traceable, embedder: Embedder) -> Traceable:
    """With `embeddings` among its results. Its module has been through `attach_modules`."""

    def call(given: dict[str, Tensor]) -> dict[str, Tensor]:
        results = traceable.call({name: it for name, it in given.items() if name != PROMPT_MASK})
        features = {TOKENS: results["last_hidden_state"], **given}
        if embedder.reads_all_layers:
            features[ALL_LAYERS] = results.pop(ALL_LAYERS)
        for module in embedder.modules:
            features |= _apply(module, traceable.module.get_submodule(module.prefix), features)
        return results | {EMBEDDINGS: features[SENTENCE][:, : embedder.truncate_dim]}

    if not embedder.modules:
        return traceable
    masks = (InputSpec(PROMPT_MASK, ("batch", "context"), "int32"),) if embedder.excludes_prompt else ()
    return replace(traceable, inputs=(*traceable.inputs, *masks), call=call)


def _apply(module: Module, weights: nn.Module, features: dict[str, Tensor]) -> dict[str, Tensor]:
    """The features that it changes, in float32."""
    match module:
        case Pooling():
            real = features["attention_mask"][..., None].float()
            kept = real if module.include_prompt else real * (1 - features[PROMPT_MASK][..., None].float())
            pooled = [_pool(mode, features[TOKENS], real, kept) for mode in module.pooling_mode]
            return {SENTENCE: torch.cat(pooled, -1)}
        case Dense():
            x = _of_width(features[module.module_input_name], module.in_features, module)
            y = getattr(nn, module.activation)()(_linear(x, weights.get_submodule("linear")))
            if module.use_residual:
                y = y + (_linear(x, weights.get_submodule("residual")) if hasattr(weights, "residual") else x)
            return {module.module_output_name or module.module_input_name: y}
        case LayerNorm():
            x, norm = _of_width(features[SENTENCE], module.dimension, module), weights.get_submodule("norm")
            weight, bias = _weight(norm, "weight").float(), _weight(norm, "bias").float()
            return {SENTENCE: functional.layer_norm(x, [module.dimension], weight, bias)}
        case Normalize() if module.module_input_name in features:
            x = features[module.module_input_name]
            unit = x * (x * x).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()
            return {module.module_output_name or module.module_input_name: unit}
        case WeightedLayerPooling():
            layers = features[ALL_LAYERS][:, :, module.layer_start :]
            shares = _weight(weights, "layer_weights").float()
            if layers.shape[2] != len(shares):
                message = f"`{module.prefix}` weighs {len(shares)} layers, but gets {layers.shape[2]}"
                raise InputError(message, hint=RESTORE)
            return {TOKENS: (layers * shares[:, None]).sum(2) / shares.sum()}
    return {}


def _weight(holder: nn.Module, name: str) -> Tensor:
    weight: Tensor = getattr(holder, name)
    return weight


def _linear(x: Tensor, holder: nn.Module) -> Tensor:
    weight = _weight(holder, "weight")
    return functional.linear(x.to(weight.dtype), weight, getattr(holder, "bias", None)).float()


def _of_width(x: Tensor, width: int, module: Module) -> Tensor:
    if x.shape[-1] != width:
        raise InputError(f"`{module.prefix}` takes {width} features, but gets {x.shape[-1]}", hint=RESTORE)
    return x


def _pool(mode: str, hidden: Tensor, real: Tensor, kept: Tensor) -> Tensor:
    """The masks are [batch, context, 1]. `real` is 0 for padding on either side, `kept` also for a prompt."""
    if mode == "max":
        return torch.where(kept > 0, hidden, -1e9).amax(1)
    ordinals = torch.arange(1, hidden.shape[1] + 1, dtype=torch.int32)[:, None].float()
    if mode in ("cls", "lasttoken"):
        # With no token kept, sentence-transformers takes the first, or for `lasttoken` zeros.
        order = kept * ordinals if mode == "lasttoken" else kept + 1 / (ordinals + 1)
        chosen = torch.where(order == order.amax(1, keepdim=True), hidden, 0)
        return (chosen * kept if mode == "lasttoken" else chosen).sum(1)
    weights = kept
    if mode == "weightedmean":
        first = -torch.where(real > 0, -ordinals, -1e9).amax(1, keepdim=True)
        weights = kept * (ordinals - first + 1)
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) * (total.rsqrt() if mode == "mean_sqrt_len_tokens" else 1 / total)
