# The keys of version 1 that config-v1.yaml cannot hold at the same time.
version: 1
weights: hf://example/net@v2
parallel: {pipeline: 2, tensor: 3, experts: false}
limits: {frames: 100}
model:
  factory: net.py:build
  layers: encoder.blocks
  inputs:
    x: {shape: [batch, frames, 32], dtype: float32}
    mask: {shape: [batch, frames], dtype: bool}
