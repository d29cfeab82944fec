"""The file formats in which weights and drafts are stored."""
