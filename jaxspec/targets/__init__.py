"""Target models, in Flax NNX."""
