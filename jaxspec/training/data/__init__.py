"""Training data: the prompts, the target's answers to them, and the file that stores both."""
