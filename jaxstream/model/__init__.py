"""The network: the layers and the decoder that all model families share, and a backbone for each family."""
