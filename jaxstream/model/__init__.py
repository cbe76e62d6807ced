"""The network: tower, projector, decoder and heads."""
