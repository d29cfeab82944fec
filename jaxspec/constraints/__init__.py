"""Constrained output: from a JSON schema to a regular expression, and on to a token automaton."""
