"""Loading and saving targets and drafts. No code from a checkpoint is ever run."""
