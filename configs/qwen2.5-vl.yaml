# Aha's heads and loss on Qwen2.5-VL. Give it data with data=FILE.
# lm_head stays frozen, since this base already answers in its own template.
extends: aha-paper
model:
  base: Qwen/Qwen2.5-VL-7B-Instruct
  train: [lora, projector, heads]
