"""Tiny seeded checkpoints that transformers writes, and the numbers that transformers computes from them."""

import copy
import string
from pathlib import Path

import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# Sizes that few device counts divide, and windows that a short prompt outgrows.
_SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROTARY = {**_SIZES, "intermediate_size": 70, "num_key_value_heads": 3}
_GEMMA = {**_ROTARY, "head_dim": 12, "query_pre_attn_scalar": 10, "sliding_window": 7}
_GEMMA3 = {
    **_GEMMA,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "rope_local_base_freq": 100.0,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}

FAMILIES = {
    "llama": {**_ROTARY, "hidden_size": 72, "num_attention_heads": 9},
    "mistral": {**_ROTARY, "head_dim": 12, "sliding_window": 7},
    "qwen2": {**_ROTARY, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": {**_ROTARY, "head_dim": 12, "tie_word_embeddings": True},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "phi3": {**_ROTARY, "partial_rotary_factor": 0.75, "sliding_window": 7},
    "gpt2": _SIZES,
    # transformers' default kernel for experts needs widths that are multiples of 4.
    "mixtral": {**_ROTARY, "intermediate_size": 68, "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {
        **_ROTARY,
        "head_dim": 12,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "bert": {**_SIZES, "intermediate_size": 70},
}
DECODERS = tuple(family for family in FAMILIES if family != "bert")


def write_checkpoint(
    folder, family, *, dtype="float32", tokenizer=False, seed=0, save_options=None, **overrides
):
    """Write a model of `family` and return its folder.

    `overrides` are settings of its config, `dtype` is that of the stored weights, and `save_options` go to
    `save_pretrained`.
    """
    settings = copy.deepcopy({**FAMILIES[family], **overrides})
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 4}
    model = _auto_class(family).from_config(transformers.AutoConfig.for_model(family, **settings))
    _randomize(model, seed, norm_mean=0.0 if family.startswith("gemma") else 1.0)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.save_pretrained(folder, **(save_options or {}))
    if tokenizer:
        write_tokenizer(folder)
    return Path(folder)


def write_tokenizer(folder):
    """One token for each printable ASCII character, and a chat template. It fills the default vocabulary."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *string.printable[:97]]
    vocabulary = {word: index for index, word in enumerate(words)}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    characters.decoder = tokenizers.decoders.Fuse()
    template = (
        "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, chat_template=template, **special
    )
    wrapped.save_pretrained(folder)


def reference_model(folder):
    """In float32, and with eager attention, which alone applies soft caps."""
    family = transformers.AutoConfig.from_pretrained(folder).model_type
    return (
        _auto_class(family).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    )


@torch.no_grad()
def reference_logits(folder, tokens):
    """A tensor [length, vocab] for a row of tokens, or [batch, length, vocab] for rows of equal length."""
    tokens = torch.as_tensor(tokens).long()
    logits = reference_model(folder)(input_ids=torch.atleast_2d(tokens), use_cache=False).logits
    return logits[0] if tokens.ndim == 1 else logits


@torch.no_grad()
def reference_hidden_state(folder, **inputs):
    """An encoder's last hidden state for `input_ids`, `attention_mask` and `token_type_ids`."""
    tensors = {name: torch.as_tensor(value).long() for name, value in inputs.items()}
    return reference_model(folder)(**tensors).last_hidden_state


def _auto_class(family):
    return transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomize(model, seed, norm_mean):
    """Fresh models have zero biases, unit norms and tiny weights, which hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.2 * noise)
        elif parameter.ndim == 1:
            parameter.copy_(norm_mean + 0.2 * noise)
        else:
            inputs = parameter.shape[0 if ".c_" in name else -1]  # GPT-2 stores its weights transposed
            parameter.copy_(noise * inputs**-0.5)
