"""The top-k log-probabilities of each row of logits, for a draft's tree search."""
