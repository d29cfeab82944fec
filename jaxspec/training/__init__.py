"""Training a draft on text that its target generates."""
