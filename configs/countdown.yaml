# GRPO on text alone: reach a target from given numbers. It makes its own puzzles.
objective: grpo
data: countdown
steps: 400
examples_per_device: 4
model:
  base: Qwen/Qwen2.5-3B-Instruct
  train: [lora]
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
prompts:
  system: You solve number puzzles. You think first, and then answer.
optimizer:
  learning_rate: 2.0e-5
grpo:
  rewards: {form: 1.0, equation: 1.0}
  max_reply_tokens: 512
  kl: 0.001
validation:
  every_steps: 50
  at_start: true
checkpoint:
  best: reward
