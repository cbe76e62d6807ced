"""From annotation files and videos to the rows of a step. Nothing here imports JAX."""
