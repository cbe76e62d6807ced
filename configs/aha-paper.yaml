# Aha as its later code runs it.
extends: aha
model:
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
loss:
  weights: {relevance: 8.0, uncertainty: 0.1}
  log_variance_range: [-4.0, 1.5]
  spread_bonus: 1.0e-3
