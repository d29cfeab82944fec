"""Routing rows to the experts of a mixture-of-experts layer, and combining their outputs."""
