"""The drafts, one kind to a file, behind `jaxspec.protocols.Draft`."""
