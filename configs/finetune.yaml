# Continues an adapter or a run on new data, with a fresh optimiser. Give it model.adapter=ID_OR_DIR data=FILE.
# The base, LoRA's rank and targets, the heads, the pooling and the layout all come from the adapter.
examples_per_step: 8
model:
  base: null
  # lm_head stays as the adapter has it. Training it would not fit a 24 GB card.
  train: [lora, projector, heads]
  # Adds no head that the adapter lacks.
  heads: {informative: null, relevance: null, uncertainty: null}
loss:
  auto: true
optimizer:
  learning_rate: 2.0e-5
validation:
  at_start: true
  share: 0.1
  every_steps: 100
