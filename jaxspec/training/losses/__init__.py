"""The training pass and the loss of each kind of draft."""
