# Every key of version 1. Later versions of shardc must read this file as it is.
version: 1
weights: model
target: cpu:x86-64-v3
dtype: bfloat16
memory: 1GiB
limits: {batch: 2, context: 500}
compiler_flags: [--iree-opt-level=O2]
stages:
  - {layers: 0-2, devices: [0, 1]}
  - layers: 3
    devices: [2]
    target: cuda:sm_80
    memory: 2GB
    experts: false
    compiler_flags: [--iree-opt-level=O3]
rules:
  "model.embed_tokens.weight": replicate
  "*.1.mlp.down_proj.weight": {split: 0, unit: 2 * head_dim}
  "*.mlp.up_proj.weight": {split: 0, parts: [intermediate], follow: gate_proj.weight}
