"""Plans of checkpoints that are only headers."""

from pathlib import Path

from sharding.config import Config, load_config
from sharding.frontends import choose_front_end
from sharding.plan import make_plan
from sharding.theta import load_theta
from tests.support.sparse import write_sparse_llama

SMOLLM2 = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}


def write_smollm2_shape(folder, **settings):
    return write_sparse_llama(folder, **(SMOLLM2 | settings))


def write_config(weights, text="", name="plan.yaml"):
    """A config beside the folder `weights`. The text starts on its second line."""
    path = weights.parent / name
    path.write_text(f"weights: {weights.name}\n{text}\n", encoding="utf-8")
    return path


def plan_of(weights, text=""):
    config = load_config(write_config(weights, text))
    return make_plan(config, choose_front_end(config, load_theta(weights)).outline)


def outline_of(theta):
    return choose_front_end(Config(Path(), ""), theta).outline
