# Real pretrained parts that a laptop can train. Give it your videos with data=FILE.
epochs: 10
examples_per_step: 8
examples_per_device: 4
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  tower: google/siglip-base-patch16-224
  pooling: average
  pool_stride: 14  # one token a frame
  train: [lora, projector, heads]
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
prompts:
  system: You watch a video.
loss:
  # Cross-entropy on relevance gets a new projector to read the query far sooner than smooth L1 alone.
  weights: {text: 0.5, joint: 2.0, informative: 0, relevance: 1.0, uncertainty: 0.1}
optimizer:
  learning_rate: 5.0e-4
validation:
  share: 0.1
  every_steps: 70
  shuffled_queries: true
