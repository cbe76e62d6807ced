"""Figures from scores and labels, in NumPy. Nothing here imports JAX."""
