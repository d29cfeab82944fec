"""The device's side of decoding: prefill and the speculative loop, for any model family.

Start with `loop.py`, which holds the round of draft, verify, accept and commit.
"""
