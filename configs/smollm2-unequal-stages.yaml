# yaml-language-server: $schema=shardc.schema.json
# SmolLM2 on stages of unequal width: three devices share twenty layers, and a fourth takes the rest.
version: 1
weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
limits: {batch: 2, context: 1024}
memory: 128MiB
stages:
  - {layers: 0-19, devices: [0, 1, 2]}
  - {layers: 20-29, devices: [3], memory: 256MiB}
rules:
  # Each device looks tokens up by itself, which costs memory and saves a collective.
  "model.embed_tokens.weight": replicate
