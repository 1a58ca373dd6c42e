"""The few operators that models need beyond torch's own.

A trace keeps each as one node, so it can be partitioned and compiled as a whole. Their bodies say what
each means, and are what runs in eager torch.
"""

from sharding.trace.ops.attention import paged_attention, write_cache
from sharding.trace.ops.products import look_up, multiply_batches, project, project_by_expert
from sharding.trace.ops.recurrent import causal_convolution, read_slots, scan, write_slots

__all__ = [
    "STATE_WRITERS",
    "causal_convolution",
    "look_up",
    "multiply_batches",
    "paged_attention",
    "project",
    "project_by_expert",
    "read_slots",
    "scan",
    "write_cache",
    "write_slots",
]

STATE_WRITERS = frozenset({write_cache, write_slots})
