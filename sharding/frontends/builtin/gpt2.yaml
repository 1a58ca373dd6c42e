# The layers' weights are stored as [inputs, outputs]. A weight that no rule matches is replicated.
rules:
  "transformer.wte.weight": {split: 0}
  "lm_head.weight": {split: 0}

  "*.attn.c_proj.weight": {split: 0, unit: head_dim}
  "*.attn.c_attn.weight": {split: 1, parts: 3, unit: head_dim, follow: attn.c_proj.weight}
  "*.attn.c_attn.bias": {split: 0, parts: 3, unit: head_dim, follow: attn.c_proj.weight}

  "*.mlp.c_proj.weight": {split: 0}
  "*.mlp.c_fc.weight": {split: 1, follow: mlp.c_proj.weight}
  "*.mlp.c_fc.bias": {split: 0, follow: mlp.c_proj.weight}
