"""The checkpoint format, and the weights that a run starts from."""
