"""The host's side of decoding: `generate`, `stream`, the scheduler and the compiled programs."""
