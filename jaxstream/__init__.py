"""Train and run streaming video-language models in JAX."""
