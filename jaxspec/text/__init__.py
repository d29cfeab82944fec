"""From text to token ids and back: the tokenizer, chat templates, prompts and stop strings."""
