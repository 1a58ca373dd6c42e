"""A tiny seeded checkpoint of any type that transformers has, made by shrinking its default config."""

import copy
import inspect

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCAB, LAYERS, WINDOW = 101, 4, 7
MAX_PARAMETERS = 20_000_000
# Their attention is sparse, or their delta rule decays by channel.
LARGEST = (
    *("deepseek_v32", "glm_moe_dsa", "glm5_next", "mistral_large4", "qwen4", "qwen4_moe", "minimax_m3_vl"),
    *("kimi_linear", "bailing_hybrid", "hy_v4", "deepseek_v4"),
)

# Each value, and the settings that take it where a type has them.
_SHRUNK = [
    (VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (48, "hidden_size n_embd d_model word_embed_proj_dim lru_width embedding_size attention_hidden_size"),
    (6, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (6, "encoder_attention_heads swa_num_attention_heads"),
    (6, "linear_num_value_heads mamba_n_heads mamba_num_heads"),
    (3, "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads linear_num_key_heads"),
    (8, "head_dim swa_head_dim kv_channels linear_key_head_dim state_size mamba_d_state ssm_state_size"),
    (16, "global_head_dim mamba_d_head mamba_head_dim kv_lora_rank mamba_chunk_size chunk_size"),
    (12, "linear_value_head_dim qk_nope_head_dim hidden_size_per_layer_input laurel_rank"),
    (4, "qk_rope_head_dim rotary_dim v_head_dim time_step_rank mamba_dt_rank"),
    (20, "q_lora_rank moe_intermediate_size expert_ffn_hidden_size"),
    (28, "shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size"),
    (
        72,
        "intermediate_size ffn_dim ffn_hidden_size n_inner dff intermediate_size_mlp dense_intermediate_size",
    ),
    (72, "decoder_ffn_dim encoder_ffn_dim prefix_dense_intermediate_size mlp_intermediate_size"),
    (96, "mamba_d_ssm"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts n_group n_groups mamba_n_groups zero_expert_num"),
    (1, "topk_group first_k_dense_replace num_dense_layers"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (256, "max_position_embeddings n_positions max_seq_len"),
    # With few heads, rectified scores would tie at zero. A budget is a tenth of the longest test's prompt.
    (32, "index_n_heads indexer_n_heads"),
    (8, "index_head_dim indexer_head_dim linear_head_dim index_topk indexer_budget"),
    (6, "linear_num_heads"),
    (2, "num_experts_per_token index_topk_blocks hc_sinkhorn_iters heads_per_ngram"),
    (4, "index_kpool index_block_size"),
    (10, "hc_lowrank o_lora_rank"),
    (1, "num_expert_group"),
    (0, "pad_token_id"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
]
SHRUNK = {name: value for value, names in _SHRUNK for name in names.split()}
_TOWER = dict.fromkeys(["num_hidden_layers", "depth"], 1) | dict.fromkeys(
    ["num_attention_heads", "num_heads", "num_key_value_heads"], 2
)
_TOWER |= dict.fromkeys(
    [
        "hidden_size",
        "intermediate_size",
        "out_hidden_size",
        "embed_dim",
        "projection_intermediate_size",
        "projector_hidden_size",
        "merged_hidden_size",
    ],
    48,
)
_TOWER |= {"head_dim": 24}
_LATENT = {"num_key_value_heads": 6, "head_dim": SHRUNK["qk_rope_head_dim"]}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
_HYBRID = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
_CONVOLVING = ["conv", "full_attention", "conv", "conv"]
_REUSING = ["full", "full", "shared", "full"]  # the choice crosses from the first stage to the second
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Where the shrunk settings do not fit together, or would leave a kind of layer out.
PARTICULAR = {
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"indexer_types": _REUSING} for name in ("glm_moe_dsa", "hy_v4")},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", *_COMPRESSED, _COMPRESSED[0]],
        "compress_rates": dict(zip(_COMPRESSED, (4, 24), strict=True)),
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "index_topk": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "o_groups": 3,
        "partial_rotary_factor": 0.25,
    },
    "glm5_next_text": {
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
        "indexer_types": _REUSING,
        "qk_rope_head_dim": 0,
        "head_dim": 0,
    },
    "minimax_m3_vl_text": {"layer_types": ["full_attention", *["indexed_attention"] * 3], "index_n_heads": 3},
    "mistral_large4_text": {
        "indexer_types": ["full", "full", "full", "shared"],
        "no_rope_layers": [1, 0, 1, 1],
        "kv_source_layers": [0, 1, 0, 0],
    },
    "qwen4_moe_text": {
        "ple_layer_ids": [1],
        "ple_embed_dim": 16,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 2,
        "eos_token_id": 30,
    },
    **dict.fromkeys(["glm4v_text", "qwen2_vl_text", "qwen2_5_vl_text"], _MROPE),
    "step3p5": {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"] * 2},
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": _EXPERTS,
    "diffllama": {"num_key_value_heads": 2},
    "dots1": _EXPERTS,
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING
    | {
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
        "global_head_dim": 16,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 2},
    "lfm2": {"layer_types": _CONVOLVING, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": _CONVOLVING},
    "llama4_text": {"floor_scale": 5},
    "longcat_flash": {"num_layers": 2, "qk_head_dim": 16},
    "mamba2": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 3},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}


def tiny_config(model_type, **overrides):
    kind = transformers.CONFIG_MAPPING[model_type]
    if "text_config" in kind.sub_configs:
        return _tiny_wrapper(kind, overrides)
    defaults, taken = kind().to_dict(), inspect.signature(kind.__init__).parameters
    present = {name for name in taken if defaults.get(name) is not None}
    settings = {name: value for name, value in SHRUNK.items() if name in present}
    if "kv_lora_rank" in settings:
        settings |= {name: value for name, value in _LATENT.items() if name in present}
    for name in present:
        value, depth = defaults[name], defaults.get("num_hidden_layers")
        if isinstance(value, list) and len(value) == depth and not name.endswith(("idxs", "moe_layers")):
            settings[name] = _some_of_each(value, name)
    return kind(**copy.deepcopy(settings | PARTICULAR.get(model_type, {}) | overrides))


def _tiny_wrapper(kind, overrides):
    """A text model inside a multimodal one. Its towers are as small as their settings allow."""
    default, taken = kind(), inspect.signature(kind.__init__).parameters
    parts = {"text_config": tiny_config(default.text_config.model_type, **overrides)}
    for name in kind.sub_configs.keys() - parts.keys():
        if (tower := getattr(default, name, None)) is not None:
            settings = tower.to_dict()
            parts[name] = settings | {key: it for key, it in _TOWER.items() if type(settings.get(key)) is int}
    sizes = {
        key: it for key, it in _TOWER.items() if key in taken and type(getattr(default, key, None)) is int
    }
    return kind(**parts, **sizes)


def _some_of_each(by_layer, name):
    """Four layers' settings, with the first and the last layer's in their places."""
    if name in SHRUNK or name.endswith("heads_per_layer"):
        return [SHRUNK.get(name, 6)] * LAYERS
    others = [it for at, it in enumerate(by_layer) if it not in by_layer[:at]][1:]
    return [by_layer[0], *(others + by_layer[1:] * 2)[: LAYERS - 2], by_layer[-1]]


def write_tiny(folder, model_type, auto=None, **overrides):
    """Gives the model as transformers loads it from the folder, in float32 and with eager attention."""
    config = tiny_config(model_type, **overrides)
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        "text_config" in config.sub_configs or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto = auto or (
        transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"shrinking leaves {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    randomize(model)
    model.save_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return type(model).from_pretrained(folder, dtype=torch.float32, **options).eval()


@torch.no_grad()
def randomize(model):
    """Fresh models have zero biases, unit norms and tiny weights, which hide most mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # a table that routes each token id to experts
            tensor.copy_(torch.rand(len(tensor), 8, generator=generator).argsort()[:, : tensor.shape[1]])
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            is_matrix = tensor.ndim > 1 and not name.endswith(("bias", "A_log", "decay", "slope_rate"))
            if is_matrix:
                tensor.copy_(noise * max(tensor.shape[-1], 4) ** -0.5)
            elif not name.endswith(("decay", "slope_rate", "running_var")):
                tensor.add_(0.2 * noise)
