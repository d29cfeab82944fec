"""Training data: the prompts, the answers that the target generates, and their file."""
