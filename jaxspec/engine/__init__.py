"""The host's side of decoding: the scheduler, the paged KV cache's bookkeeping, and their clients.

Start with `scheduler.py`. `generate`, `stream` and `score` drive a scheduler in the caller's thread,
and an `Engine` drives one in a thread of its own.
"""
