# GRPO on the default run's shapes. Give it model.adapter=RUN, a briefly trained default run.
extends: grpo
data: demo
steps: 60
examples_per_device: 8
model:
  train: [projector, decoder, embeddings, lm_head, heads]
optimizer:
  learning_rate: 2.0e-4
grpo:
  max_reply_tokens: 8
  max_replies: 6
validation:
  every_steps: 20
