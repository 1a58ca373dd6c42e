"""What every built-in model says about itself without torch: its sizes, and its weights' names and shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

from sharding.theta.json_fields import Fields

Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"
MAX_LAYERS = 10_000

# transformers has several names for some functions.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_new"
    ),
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}

_CONFIG_KEYS = {
    "family": "model_type",
    "layers": "num_hidden_layers",
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "intermediate": "intermediate_size",
    "activation": "hidden_act",
    "tied": "tie_word_embeddings",
}


@dataclass(frozen=True)
class Settings(ABC):
    """A `config.json`, checked and with one spelling for each thing."""

    architecture: ClassVar[str]  # the name of its torch file and of its rules
    kind: ClassVar[Literal["decoder", "encoder"]]
    layers_path: ClassVar[str]
    embedding: ClassVar[str]  # the weight that a tied head shares
    attention_output: ClassVar[str]  # within a layer, the weight whose split decides a rank's heads

    family: str
    layers: int
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    activation: str
    tied: bool
    max_context: int

    @property
    def refill_at(self) -> int | None:
        """The total length past which every position is encoded differently, so that the cache is stale."""
        return None

    @property
    def chosen_experts(self) -> int:
        return 1

    def window_of(self, layer: int) -> int:
        return 0

    def sizes(self) -> dict[str, int]:
        """The names that rules may use for sizes."""
        names = ("vocab", "hidden", "heads", "kv_heads", "head_dim", "intermediate")
        return {name: getattr(self, name) for name in names}

    def as_json(self) -> dict[str, Any]:
        """Everything that a module has compiled in, flat, under the names that `config.json` uses."""
        values = asdict(self)
        del values["max_context"]  # it only bounds `limits`, and fine-tunes often change it
        return dict(_flatten({_CONFIG_KEYS.get(name, name): value for name, value in values.items()}))

    @abstractmethod
    def shapes_before_layers(self) -> Shapes: ...

    @abstractmethod
    def layer_shapes(self, layer: int) -> Shapes:
        """By their names within the layer. A shape of three dimensions is a stack of experts."""

    @abstractmethod
    def shapes_after_layers(self) -> Shapes: ...

    @abstractmethod
    def spellings(self, name: str) -> list[str]:
        """The keys under which checkpoints store a weight, the usual one first."""


def read_activation(fields: Fields, key: str) -> str:
    return _ACTIVATIONS[fields.choice(key, _ACTIVATIONS)]


def read_head_count(fields: Fields, key: str, hidden: int) -> int:
    """The number of heads of a model whose heads divide its hidden size among them."""
    heads = fields.integer(key)
    if hidden % heads:
        raise fields.invalid(key, f"a divisor of the hidden size, {hidden}")
    return heads


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def layer_norm_shapes(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def with_any_prefix(name: str, prefix: str) -> list[str]:
    """Keys lose the prefix when a model is saved without its head, and gain it when saved in a wrapper."""
    return [name, *([name.removeprefix(prefix)] if name.startswith(prefix) else []), prefix + name]


def _flatten(values: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{path}{name}.")
        elif value is not None:
            yield path + name, list(value) if isinstance(value, tuple) else value
