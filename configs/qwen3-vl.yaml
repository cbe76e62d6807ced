# Aha's heads and loss on Qwen3-VL. Give it data with data=FILE.
extends: qwen2.5-vl
model:
  base: Qwen/Qwen3-VL-8B-Instruct
