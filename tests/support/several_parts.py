"""Tiny encoder-decoders, and tiny models of images with their processors."""

import io
import string

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from sharding.frontends.transformers.pillow_processors import KimiImages, Llama4Images
from sharding.frontends.transformers.processor import processor_class
from tests.support.tiny_models import VOCAB, randomize, tiny_config

_T5 = {"d_model": 48, "d_kv": 8, "d_ff": 72, "num_heads": 6, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {
    "relative_attention_max_distance": 20,
    "relative_attention_num_buckets": 8,
    "decoder_start_token_id": 0,
}
_BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 128}
_BART |= {
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 72,
}
TRANSLATORS = {
    "t5": _T5 | {"feed_forward_proj": "gated-gelu"},
    "mt5": _T5,
    "bart": _BART | {"forced_bos_token_id": 5},
    "marian": _BART | {"pad_token_id": 100, "decoder_start_token_id": 100, "scale_embedding": True},
}

_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<open>", "<close>", "<break>", "<|video|>"]
_SPECIAL += ["<|image|>", "<|patch|>"]
IMAGE, OPEN, CLOSE = 4, 5, 6
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "head_dim": 16,
}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 4}
_TOWER |= {"patch_size": 4, "image_size": 24}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "mrope_section": [4, 2, 2],
    "partial_rotary_factor": 1.0,
}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 4, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 25}
_QWEN = {
    "image_token_id": IMAGE,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
    "video_token_id": 8,
}
_DELTAS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_DELTAS |= {
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GLM = {
    "image_token_id": IMAGE,
    "video_token_id": 8,
    "vision_config": _QWEN_TOWER | {"image_size": 20, "projection_intermediate_size": 40},
}
_GEMMA4 = {
    "use_bidirectional_attention": "vision",
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB,
}
_GEMMA4_TOWER = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "position_embedding_size": 64,
    "pooling_kernel_size": 2,
}
_LLAMA4_TOWER = {"intermediate_size": 128} | dict.fromkeys(
    ["projector_input_dim", "projector_output_dim", "vision_output_dim"], 40
)
# A text model that is given by its type is that type's tiny one.
SEERS = {
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER,
        "image_token_index": IMAGE,
    },
    "gemma3": {
        "text_config": _TEXT | _WINDOWS,
        "vision_config": _TOWER,
        "mm_tokens_per_image": 9,
        "image_token_index": IMAGE,
    },
    "mistral3": {
        "text_config": _TEXT,
        "vision_config": _TOWER | {"image_size": 64},
        "image_token_index": IMAGE,
    },
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN
    | {"text_config": _TEXT | _DELTAS | {"rope_parameters": _MROPE}, "vision_config": _QWEN_TOWER},
    "qwen4_moe": _QWEN | {"text_config": "qwen4_moe_text", "vision_config": _QWEN_TOWER},
    "glm4v": _GLM
    | {
        "text_config": _TEXT | {"num_attention_heads": 3, "num_key_value_heads": 3, "rope_parameters": _MROPE}
    },
    "glm5_next": _GLM | {"text_config": "glm5_next_text"},
    "gemma4": {
        "text_config": _TEXT | _WINDOWS | _GEMMA4,
        "vision_config": _TOWER | _GEMMA4_TOWER,
        "image_token_id": IMAGE,
    },
    "llama4": {
        "text_config": "llama4_text",
        "vision_config": _TOWER | _LLAMA4_TOWER,
        "image_token_index": _SPECIAL.index("<|patch|>"),
    },
    "kimi_k25": {
        "text_config": "deepseek_v3",
        "vision_config": _TOWER | {"pos_emb_height": 5, "pos_emb_width": 5},
        "projection_hidden_size": 32,
        "image_token_id": IMAGE,
    },
}


def _saved(folder, auto, model_type, settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager").eval()


def write_translator(folder, model_type):
    settings = TRANSLATORS[model_type] | {"vocab_size": VOCAB}
    forced = settings.pop("forced_bos_token_id", None)
    model = _saved(folder, transformers.AutoModelForSeq2SeqLM, model_type, settings)
    model.generation_config.update(forced_bos_token_id=forced, no_repeat_ngram_size=2)
    model.generation_config.save_pretrained(folder)
    return model


def write_seer(folder, model_type):
    """The model and its processor."""
    processor = _processor(model_type)
    processor.save_pretrained(folder)
    settings = SEERS[model_type]
    if isinstance(text := settings["text_config"], str):
        settings = settings | {"text_config": tiny_config(text)}
    return _saved(folder, transformers.AutoModelForImageTextToText, model_type, settings), processor


def _processor(model_type):
    words = [*_SPECIAL, *string.printable[:83], *" \n{|}~^"]
    characters = tokenizers.Tokenizer(
        tokenizers.models.BPE({it: at for at, it in enumerate(words)}, [], unk_token="<unk>")
    )
    characters.decoder = tokenizers.decoders.Fuse()
    characters.add_special_tokens(_SPECIAL)
    roles = {
        "image_token": "<image>",
        "boi_token": "<open>",
        "eoi_token": "<close>",
        "video_token": "<|video|>",
    }
    roles |= {"vision_start_token": "<open>", "vision_end_token": "<close>"}
    roles |= {"boa_token": "<open>", "eoa_token": "<close>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="<pad>", eos_token="</s>", extra_special_tokens=roles
    )
    marks = {"gemma3": "<open>", "llama4": "<|image|>"} | dict.fromkeys(
        ["llava", "mistral3", "gemma4"], "<image>"
    )
    mark = marks.get(model_type, "<open><image><close>")
    template = (
        "{% for message in messages %}<s>{% for part in message.content %}"
        f"{{{{ part.text or '{mark}' }}}}"
        "{% endfor %}</s>{% endfor %}<s>"
    )
    common = {"tokenizer": tokenizer, "chat_template": template}
    if model_type == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
        counting = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, patch_size=4, **counting, **common)
    if model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        return transformers.Gemma3Processor(images, image_seq_length=9, **common)
    if model_type == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
        marks = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<close>"}
        return processor_class(model_type)(images, patch_size=4, spatial_merge_size=2, **marks, **common)
    if model_type == "llama4":
        images = Llama4Images(size={"height": 24, "width": 24}, max_patches=2)
        return processor_class(model_type)(images, patch_size=4, **common)
    if model_type == "gemma4":
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        return processor_class(model_type)(None, images, video_processor=None, **common)
    pixels = {"size": {"shortest_edge": 64, "longest_edge": 4096}}
    kind, settings = {
        "glm4v": (transformers.Glm4vImageProcessorPil, pixels),
        "glm5_next": (transformers.Glm5NextImageProcessorPil, {}),
        "kimi_k25": (KimiImages, {}),
    }.get(model_type, (transformers.Qwen2VLImageProcessorPil, pixels))
    return processor_class(model_type)(kind(patch_size=4, **settings), **common)


def noise_image(width, height, format="PNG"):
    pixels, file = (
        np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8),
        io.BytesIO(),
    )
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()
