# yaml-language-server: $schema=shardc.schema.json
# Llama 3.1 405B on two hosts of eight H100s, a stage on each. The repository is gated: run `hf auth login` first.
version: 1
weights: hf://meta-llama/Llama-3.1-405B-Instruct
parallel: {pipeline: 2, tensor: 8}
target: cuda:sm_90
dtype: bfloat16
memory: 80GB
limits: {batch: 16, context: 32768}
