"""The training run: objective, step, loop and monitoring."""
