"""The method in PyTorch, on transformers and PEFT: the baseline of parity tests and benchmarks."""
