"""Measuring on the user's own device: `jaxspec bench`, `jaxspec check`, `sweep` and `tune`."""
