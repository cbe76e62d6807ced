# A tiny model that learns to find and caption coloured shapes. It makes its own data and needs no network.
data: demo
steps: 600
examples_per_step: 8
model:
  base: demo
  pool_stride: 2
  train: [projector, decoder, embeddings, lm_head, heads]
loss:
  weights: {text: 1.0, informative: 1.0}
optimizer:
  learning_rate: 2.0e-3
validation:
  every_steps: 150
  shuffled_queries: true
