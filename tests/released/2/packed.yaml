weights: mixtral
target: cpu:x86-64-v2
parallel: {tensor: 2, experts: true}
limits: {batch: 2, context: 64}
rules:
  "lm_head.weight": {split: 1}
