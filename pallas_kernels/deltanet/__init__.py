"""Gated DeltaNet: the recurrence, and the row-wise work before and after it."""
