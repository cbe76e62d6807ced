# A whole pretrained video-language model that a laptop can train. Give it your videos with data=FILE.
epochs: 4
examples_per_step: 2
video:
  fps: 1
  max_frames: 24  # At 77 tokens a frame, these fit the default window for watching.
model:
  base: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  train: [lora, heads]
  lora:
    rank: 16
    alpha: 32
    targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
loss:
  weights: {text: 0.5, joint: 2.0, informative: 0, relevance: 1.0, uncertainty: 0.1}
optimizer:
  learning_rate: 3.0e-4
validation:
  share: 0.1
  every_steps: 50
