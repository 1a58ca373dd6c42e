weights: mistral
target: cpu:x86-64-v2
limits: {batch: 2, context: 512, tokens: 1024}
