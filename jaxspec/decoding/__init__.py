"""The loop: draft, verify, accept and commit. It knows no model family."""
