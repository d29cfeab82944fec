"""The built-in implementations of `jaxspec.protocols.Draft`, and their shared tree search."""
