# yaml-language-server: $schema=../shardc.schema.json
# A module of your own: transformers' ViT on four devices. It needs --allow-code.
version: 1
weights: hf://google/vit-base-patch16-224
model:
  factory: net.py:build
  layers: vit.layers
  inputs:
    pixel_values: {shape: [batch, 3, 224, 224], dtype: float32}
  rename:  # as transformers does when it loads this checkpoint
    "vit.encoder.layer.*": "vit.layers.*"
    "*.attention.query.*": "*.q_proj.*"
    "*.attention.key.*": "*.k_proj.*"
    "*.attention.value.*": "*.v_proj.*"
    "*.attention.output.dense.*": "*.attention.o_proj.*"
    "*.intermediate.dense.*": "*.mlp.fc1.*"
    "*.output.dense.*": "*.mlp.fc2.*"
parallel: {pipeline: 2, tensor: 2}
rules:
  "*.attention.attention.*": {split: 0, unit: 64}  # queries, keys and values, by whole heads
  "*.intermediate.dense.*": {split: 0}
  "*.output.dense.weight": {split: 1, unit: 64}
