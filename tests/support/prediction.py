"""Checkpoints with a multi-token prediction layer in its published keys, and transformers' own reading."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.tiny_models import write_tiny

_AFTER_THE_LAST = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")


def write_predicting(folder, model_type, **settings):
    """A tiny model whose prediction layer is random, and shaped like its last layer."""
    model = write_tiny(folder, model_type, **settings)
    tensors, depth, width = (
        load_file(folder / "model.safetensors"),
        len(model.model.layers),
        model.config.hidden_size,
    )
    is_qwen, last = model_type.startswith("qwen"), f"model.layers.{depth - 1}."
    block, others = ("mtp.layers.0.", "mtp.") if is_qwen else (f"model.layers.{depth}.",) * 2
    for key in [it for it in tensors if it.startswith(last)]:
        tensors[key.replace(last, block)] = tensors[key] * (torch.rand_like(tensors[key]) + 0.5)
    *norms, projection = _QWEN if is_qwen else _AFTER_THE_LAST
    tensors |= {f"{others}{it}.weight": torch.rand(width) + 0.5 for it in norms}
    tensors[f"{others}{projection}.weight"] = torch.randn(width, 2 * width) / 8
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model


def prediction_layer_of(model):
    """transformers knows the keys only at a type's published depth, and Qwen's config does not name it."""
    config = model.config
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}\.", r"^mtp\."]
    config.num_mtp_layers = 1
    for name in ("layer_types", "mlp_layer_types"):
        if getattr(config, name, None):
            setattr(config, f"mtp_{name}", getattr(config, name)[-1:])
    return MtpModel.from_pretrained(model).eval()


@torch.no_grad()
def predicted_logits(model, layer, tokens, further=()):
    """After each token but the first, those of the next; then those after each of the `further` drafts."""
    ids = torch.tensor([[*tokens, *further]])
    previous = model(ids[:, : len(tokens) - 1], output_hidden_states=True, use_cache=False).hidden_states[-1]
    for length in range(len(tokens), ids.shape[1] + 1):
        hidden = layer.forward_layer(
            0, previous, torch.arange(1, length)[None], None, input_ids=ids[:, 1:length]
        )
        previous = torch.cat([previous, hidden[:, -1:]], 1)
    return model.lm_head(hidden)[0]
