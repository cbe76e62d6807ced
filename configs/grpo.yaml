# Teaches a trained model when to speak and what to say, from rewards.
# Give it model.adapter=RUN_OR_ADAPTER and data=FILE, with timed replies.
objective: grpo
model:
  base: null
  train: [lora, heads]
optimizer:
  learning_rate: 5.0e-6
grpo:
  rewards: {timely: 1.0, stray: 0.5, repeats: 0.5}
validation:
  share: 0.05
  every_steps: 50
  at_start: true
checkpoint:
  best: reward
