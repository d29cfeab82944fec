"""How a token is drawn from logits: the settings, the filters and the seeded noise."""
