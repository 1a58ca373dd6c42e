# A weight that no rule matches is replicated.
rules:
  "embeddings.word_embeddings.weight": {split: 0}

  # Two keys of a layer end in `output.dense.weight`, so here the first projection leads.
  "*.intermediate.dense.*": {split: 0, follow: intermediate.dense.weight}
  "*.output.dense.weight": {split: 1, follow: intermediate.dense.weight}

  "*.attention.output.dense.weight": {split: 1, unit: head_dim}
  "*.attention.self.*": {split: 0, unit: head_dim, follow: attention.output.dense.weight}
