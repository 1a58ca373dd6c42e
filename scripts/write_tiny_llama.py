"""Write a small Llama of seeded random weights, with a tokenizer, into the folder given."""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

LAYERS, HEADS, KV_HEADS, HEAD_DIM, INNER = 4, 9, 3, 16, 192
HIDDEN = HEADS * HEAD_DIM
WORDS = (
    "<unk> The capital of France is a an the and or but with on in every some no one two three model weight "
    "shard stage device rank plan layer token holds reads sends splits waits small large first last quickly"
)


def weights(vocab: int) -> dict[str, np.ndarray]:
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
        **{f"self_attn.{name}_proj": (KV_HEADS * HEAD_DIM, HIDDEN) for name in "kv"},
        **{f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")},
        "mlp.down_proj": (HIDDEN, INNER),
    }
    shapes = {"model.embed_tokens": (vocab, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (vocab, HIDDEN)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(1.0 if len(shape) == 1 else 0.0, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(folder: Path) -> None:
    vocabulary = {word: token for token, word in enumerate(WORDS.split())}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "eos_token_id": None,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(weights(len(vocabulary)), folder / "model.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
