"""The few operators that models need beyond torch's own.

A trace keeps each as one node, so it can be partitioned and compiled as a whole. Their bodies say what
each means, and are what runs in eager torch.
"""

from sharding.trace.ops.attention import paged_attention, whole_attention, write_cache
from sharding.trace.ops.indexed import choose_keys, complete_groups, indexed_attention, write_groups
from sharding.trace.ops.matmul import batch_matmul, linear, linear_by_expert, look_up
from sharding.trace.ops.recurrent import causal_convolution, read_slots, scan, write_slots
from sharding.trace.ops.serial import accumulated, best_so_far, order_of, scatter_into

__all__ = [
    "STATE_WRITERS",
    "accumulated",
    "batch_matmul",
    "best_so_far",
    "causal_convolution",
    "choose_keys",
    "complete_groups",
    "indexed_attention",
    "linear",
    "linear_by_expert",
    "look_up",
    "order_of",
    "paged_attention",
    "read_slots",
    "scan",
    "scatter_into",
    "whole_attention",
    "write_cache",
    "write_groups",
    "write_slots",
]

STATE_WRITERS = frozenset({write_cache, write_groups, write_slots})
