name: newest transformers

# transformers changes monthly, and shardc stands in for some of its functions by name.
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  models:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v7
      - name: Let transformers and what it needs be the newest
        run: sed -i -E '/^(transformers|tokenizers|huggingface.hub|hf.xet|safetensors)==/d' constraints.txt
      - run: scripts/test
      - run: scripts/coverage
