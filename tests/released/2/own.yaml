weights: net
target: cpu:x86-64-v2
stages:
  - {layers: 0-1, devices: [3, 1]}
  - {layers: 2, devices: [0]}
limits: {frames: 9}
model:
  factory: net.py:build
  layers: blocks
  inputs:
    x: {shape: [batch, frames, 8], dtype: float32}
    keep: {shape: [batch, frames], dtype: bool}
rules:
  "*.down.weight": {split: 1, unit: 5}
  "*.up.*": {split: 0, parts: 2, follow: down.weight}
