weights: qwen3_vl
inputs: [text, image]
target: cpu:x86-64-v2
limits: {batch: 2, context: 128}
