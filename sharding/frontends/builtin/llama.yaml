# The projection that ends a block decides the cut, since quantization groups lie along its input.
# A weight that no rule matches is replicated: norms, routers, and the biases that are added after a sum.
rules:
  "model.embed_tokens.weight": {split: 0}
  "lm_head.weight": {split: 0}

  "*.self_attn.o_proj.weight": {split: 1, unit: head_dim}
  "*.self_attn.q_proj.*": &heads {split: 0, unit: head_dim, follow: self_attn.o_proj.weight}
  "*.self_attn.k_proj.*": *heads
  "*.self_attn.v_proj.*": *heads
  "*.self_attn.qkv_proj.*":
    <<: *heads
    parts: [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]

  "*.mlp.down_proj.weight": {split: 1}
  "*.mlp.gate_proj.*": &width {split: 0, follow: mlp.down_proj.weight}
  "*.mlp.up_proj.*": *width
  "*.mlp.gate_up_proj.*": {<<: *width, parts: 2}

  "*.experts.down_proj.weight": {split: 1}
  "*.experts.gate_proj.weight": &expert_width {split: 0, follow: experts.down_proj.weight}
  "*.experts.up_proj.weight": *expert_width

expert_rules:
  "*.experts.*_proj.weight": {split: experts}
