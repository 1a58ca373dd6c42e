"""Lazy tensors over safetensors headers."""

from sharding.theta.checkpoint import Checkpoint
from sharding.theta.dense import Assembled, Dense, Joined, Piece, Tensor
from sharding.theta.lazy import Lazy, ShardedTensor
from sharding.theta.quantization import Quantization
from sharding.theta.quantized import Quantized, stack
from sharding.theta.tree import Theta, assemble, load_theta

__all__ = [
    "Assembled",
    "Checkpoint",
    "Dense",
    "Joined",
    "Lazy",
    "Piece",
    "Quantization",
    "Quantized",
    "ShardedTensor",
    "Tensor",
    "Theta",
    "assemble",
    "load_theta",
    "stack",
]
