# Aha as its published training log ran it. Give it data with data=FILE.
examples_per_step: 8
model:
  base: lmms-lab/llava-onevision-qwen2-7b-ov
  train: [lora, projector, lm_head, heads]
  lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [q_proj, k_proj, v_proj, gate_proj]}
loss:
  weights: {text: 0.2, informative: 0.5, relevance: 6.0, smoothness: 0.05, uncertainty: 0.3}
optimizer:
  learning_rate: 2.0e-5
