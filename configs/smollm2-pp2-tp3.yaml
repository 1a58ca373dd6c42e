# yaml-language-server: $schema=shardc.schema.json
# SmolLM2 on six devices: two pipeline stages, each split three ways by heads.
version: 1
weights: hf://HuggingFaceTB/SmolLM2-135M-Instruct
parallel: {pipeline: 2, tensor: 3}
target: cpu
dtype: float32
limits: {batch: 4, context: 2048}
