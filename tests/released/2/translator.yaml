weights: t5
target: cpu:x86-64-v2
parallel: {pipeline: 2}
limits: {batch: 2, context: 64}
