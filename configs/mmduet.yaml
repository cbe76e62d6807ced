# MMDuet: two-logit heads under one cross-entropy, and a frozen lm_head.
extends: aha-paper
examples_per_step: 128
model:
  train: [lora, projector, heads]
  heads: {relevance: softmax, uncertainty: null}
loss:
  weights: {text: 1.0, joint: 1.0, informative: 0, relevance: 0, smoothness: 0, uncertainty: 0}
