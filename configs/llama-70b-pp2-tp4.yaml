# yaml-language-server: $schema=shardc.schema.json
# Llama 3.1 70B on eight 24 GB cards. The repository is gated: run `hf auth login` first.
version: 1
weights: hf://meta-llama/Llama-3.1-70B-Instruct
parallel: {pipeline: 2, tensor: 4}
target: cuda:sm_89
dtype: bfloat16
memory: 24GB
limits: {batch: 8, context: 8192}
