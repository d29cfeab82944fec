"""From a hub id or a folder to a model. No file of a checkpoint is ever run."""
