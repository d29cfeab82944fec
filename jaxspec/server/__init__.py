"""`jaxspec serve`: OpenAI's HTTP API over an `Engine`. It needs the `serve` extra."""
