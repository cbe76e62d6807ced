# Real pretrained parts that a laptop can train. Give it your videos with data=FILE.
epochs: 4
examples_per_step: 4
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  tower: google/siglip-base-patch16-224
  pooling: average
  pool_stride: 7
  train: [lora, projector, heads]
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
prompts:
  system: You watch a video.
loss:
  weights: {text: 0.5, informative: 0.5}
optimizer:
  learning_rate: 1.0e-3
validation:
  share: 0.1
  every_steps: 50
  shuffled_queries: true
