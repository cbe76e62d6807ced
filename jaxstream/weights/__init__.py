"""Weights on disk: Hugging Face files, converted models and checkpoints."""
