# With own.yaml and packed.yaml, which have `model` and `parallel`, this holds every key of a config.
version: 1
weights: llama
target: cpu:x86-64-v3
dtype: bfloat16
memory: 1GiB
limits: {batch: 2, context: 100}
compiler_flags: [--iree-opt-level=O2]
stages:
  - {layers: 0-2, devices: [0, 1, 2]}
  - layers: 3
    devices: [3]
    target: cuda:sm_80
    memory: 2GB
    experts: false
    compiler_flags: [--iree-opt-level=O3]
rules:
  "model.embed_tokens.weight": replicate
  "*.1.mlp.down_proj.weight": {split: 0, unit: head_dim}
  "*.mlp.up_proj.weight": {split: 0, parts: [intermediate], follow: gate_proj.weight}
