weights: llama
target: cpu:x86-64-v2
parallel: {pipeline: 2, tensor: 2}
limits: {batch: 2, context: 64}
compiler_flags: [--iree-opt-level=O2]
# Not the defaults, so that an upgrade has to find the placements in the bundle.
rules:
  "*.self_attn.o_proj.weight": {split: 1, unit: 3 * head_dim}
  "*.1.mlp.down_proj.weight": {split: 0}
  "lm_head.weight": replicate
