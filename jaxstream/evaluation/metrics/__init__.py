"""Metrics as plain NumPy functions of arrays and strings. They know nothing of items or predictions."""
